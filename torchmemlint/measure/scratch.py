"""The parent's side of a trial's scratch layer: setting it up, and having the kernel enforce it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from torchmemlint.measure import landlock
from torchmemlint.measure.shared_memory import SHARED_MEMORY
from torchmemlint.runtime.launch import Scratch

# Compilers and launchers fill these from native code, so each gets an empty one.
_BUILD_CACHES = (
    "CUDA_CACHE_PATH",
    "NUMBA_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "UV_CACHE_DIR",
    "WANDB_CACHE_DIR",
    "WANDB_DATA_DIR",
    "WANDB_DIR",
)
# These are kept in the temporary folder whatever the variables say.
_TEMPORARY_CACHES = ("torchinductor_", "triton_")
_UNPRIVILEGED_PORTS = range(1024, 65536)
# Devices, and the kernel's own files.
_NOT_FILES = ("/dev", "/proc")


@contextlib.contextmanager
def scratch_in(folder: str) -> Iterator[Scratch]:
    log = Path(Scratch(folder, (), 0).hidden_log)
    log.touch()
    with contextlib.ExitStack() as made:
        caches = [cache for cache in _download_caches() if _make(cache, made)]
        scratch = Scratch(folder, list(map(str, caches)), log.stat().st_ctime)
        _mirror_temporary_folder(scratch)
        yield scratch


def environment(scratch: Scratch) -> dict[str, str]:
    return {
        "TMPDIR": scratch.temporary,
        "PYTHONDONTWRITEBYTECODE": "1",
        # Its downloader is native, and could not write to a cache that the program has moved.
        "HF_HUB_DISABLE_XET": "1",
        **{name: os.path.join(scratch.folder, name.lower()) for name in _BUILD_CACHES},
    }


def confinement(
    scratch: Scratch, allows_network: bool
) -> contextlib.AbstractContextManager[Callable[[], None] | None]:
    if not landlock.version():
        return contextlib.nullcontext()
    return landlock.confinement(
        [scratch.folder, SHARED_MEMORY, *scratch.caches], _NOT_FILES, None if allows_network else _own_ports()
    )


def _own_ports() -> set[int]:
    """The program's own ports are not known yet, so native code is only kept from the web's."""
    # It loads the whole HTTP client, which a real run has no use for.
    from urllib.request import getproxies

    proxies = {urlsplit(proxy).port for proxy in getproxies().values() if "://" in proxy}
    return set(_UNPRIVILEGED_PORTS) - proxies


def unguarded() -> str | None:
    """What the kernel cannot stop here, to be said before the run."""
    writers = "a shell command, or a library that writes from native code and is unknown to torchmemlint,"
    if not landlock.version():
        return f"this system has no Landlock, so {writers} can still change your files in this trial"
    if Path.cwd().is_relative_to(SHARED_MEMORY):
        return f"a trial needs {SHARED_MEMORY}, so {writers} can still change the files in this folder"
    if not landlock.guards_truncation():
        return f"this kernel's Landlock does not guard truncate(2), so {writers} can still shorten a file"
    return None


def _download_caches() -> list[Path]:
    """As torch and the hub find theirs. One that holds the working directory is no mere cache."""
    variables = os.environ
    caches = variables.get("XDG_CACHE_HOME", "~/.cache")
    hub = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE")
    folders = (
        os.path.join(variables.get("TORCH_HOME", f"{caches}/torch"), "hub"),
        hub or os.path.join(variables.get("HF_HOME", f"{caches}/huggingface"), "hub"),
    )
    found = [Path(os.path.expanduser(folder)).resolve() for folder in folders]
    return [folder for folder in found if not Path.cwd().is_relative_to(folder)]


def _make(cache: Path, made: contextlib.ExitStack) -> bool:
    """Landlock can allow only a folder that exists. It goes again if nothing is downloaded."""
    with contextlib.suppress(OSError):
        for folder in (*reversed(cache.parents), cache):
            if not folder.exists():
                folder.mkdir()
                made.callback(_remove_if_empty, folder)
    return cache.is_dir()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _mirror_temporary_folder(scratch: Scratch) -> None:
    """Any program may write to the trial's TMPDIR. The real one shows through: it may hold a job's data."""
    os.mkdir(scratch.temporary)
    with contextlib.suppress(PermissionError):
        for entry in Path(tempfile.gettempdir()).resolve().iterdir():
            if str(entry) != scratch.folder and not entry.name.startswith(_TEMPORARY_CACHES):
                Path(scratch.temporary, entry.name).symlink_to(entry)
