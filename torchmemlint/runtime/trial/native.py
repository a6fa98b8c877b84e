"""The libraries that open files in native code. Each is handed a place in the layer for the path."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import tempfile
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from .layer import Layer
from .replacing import replace_everywhere, substitute

_URL = re.compile(r"(?!file:)\w+://")


@dataclass
class Call:
    args: list[Any]
    kwargs: dict[str, Any]

    def get(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    def put(self, position: int, keyword: str, value: Any) -> None:
        """In place of an argument, if that was given."""
        if position < len(self.args):
            self.args[position] = value
        elif keyword in self.kwargs:
            self.kwargs[keyword] = value


# Gives the place on the disk for a path, by what the call is to do with it.
Use = Callable[[Layer, str, Call], str]


def reads(layer: Layer, path: str, call: Call) -> str:
    if layer.is_pristine():
        return path
    try:
        entry = layer.find(path)
    except OSError:
        # The library has its own error for that.
        return path
    if entry.stored is None:
        return layer.layer + entry.path if entry.path in layer.hidden() else path
    return layer.to_list(entry) if entry.is_folder else entry.stored


def enters(layer: Layer, path: str, call: Call) -> str:
    """A program that is started there sees the real folder, if there is one."""
    return layer.find(path).stored or path


def runs(layer: Layer, word: str, call: Call) -> str:
    """Python opens its script before anything is redirected, and the trial may have written that."""
    return reads(layer, word, call) if word.endswith(".py") and _is_in_layer(layer, word, call) else word


def _is_in_layer(layer: Layer, word: str, call: Call) -> bool:
    return not call.get(10, "cwd") and os.path.isfile(word) and layer.find(word).is_layered


def replaces(layer: Layer, path: str, call: Call) -> str:
    return layer.to_write(layer.find(path), keeps_content=False)


def updates(layer: Layer, path: str, call: Call) -> str:
    return layer.to_write(layer.find(path))


def fills(layer: Layer, path: str, call: Call) -> str:
    """A folder in which the library writes files of its own naming."""
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    folder = layer.find(path)
    return layer.to_fill(folder) if folder.is_folder else layer.to_write(folder)


def by_mode(position: int, keyword: str = "mode") -> Use:
    def use(layer: Layer, path: str, call: Call) -> str:
        mode = call.get(position, keyword) or "r"
        if mode in ("r", "rb"):
            return reads(layer, path, call)
        return (replaces if mode in ("w", "wb", "w+") else updates)(layer, path, call)

    return use


def maps(layer: Layer, path: str, call: Call) -> str:
    return (updates if call.get(1, "shared") else reads)(layer, path, call)


def lmdb_environment(layer: Layer, path: str, call: Call) -> str:
    if not call.kwargs.get("readonly"):
        return fills(layer, path, call)
    # A reader writes the lock file, and only to hold off writers. A dataset is too large to copy for that.
    call.kwargs["lock"] = False
    return reads(layer, path, call)


def database(layer: Layer, path: str, call: Call) -> str:
    """SQLite keeps its journals beside the database, and even a reader writes those."""
    if path in ("", ":memory:"):
        return path
    if path.startswith("file:") and call.get(7, "uri"):
        parts = urllib.parse.urlsplit(path)
        options = urllib.parse.parse_qs(parts.query)
        file = urllib.parse.unquote(parts.path)
        if options.get("mode") == ["memory"] or file in ("", ":memory:"):
            return path
        is_only_read = options.get("mode") == ["ro"] or "immutable" in options
        place = (
            reads(layer, file, call) if is_only_read and not _has_wal(file) else _copy_database(layer, file)
        )
        return f"file:{urllib.parse.quote(place)}?{parts.query}"
    return _copy_database(layer, path)


def _has_wal(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        # The header's write version is 2 for a write-ahead log.
        return file.read(19)[18:] == b"\2"
    return False


def _copy_database(layer: Layer, path: str) -> str:
    entry = layer.find(path)
    for suffix in ("-wal", "-journal"):
        layer.to_write(layer.find(entry.path + suffix))
    return layer.to_write(entry)


@dataclass(frozen=True)
class Opener:
    """A function, class or method, and which of its arguments is a path."""

    name: str
    # None for a folder in which it writes a few files, and returns their paths.
    use: Use | None
    position: int = 0
    keyword: str = ""


OPENERS: Mapping[str, Sequence[Opener]] = {
    "torch": (
        Opener("_C.PyTorchFileWriter.__init__", replaces, 1),
        Opener("_C.PyTorchFileReader.__init__", reads, 1),
        Opener("_C.ScriptModule.save", replaces, 1, "filename"),
        Opener("_C.ScriptModule._save_for_mobile", replaces, 1, "filename"),
        Opener("_C.ScriptFunction.save", replaces, 1, "filename"),
        Opener("_C.import_ir_module", reads, 1),
        Opener("_C._load_for_lite_interpreter", reads),
        Opener("_C._autograd._ProfilerResult.save", replaces, 1),
        Opener("_C._distributed_c10d.FileStore.__init__", updates, 1, "file_name"),
        Opener("UntypedStorage.from_file", maps, 0, "filename"),
        Opener("from_file", maps, 0, "filename"),
    ),
    "safetensors": (
        Opener("serialize_file", replaces, 1, "filename"),
        Opener("safe_open", reads, 0, "filename"),
    ),
    "tokenizers": (
        Opener("Tokenizer.save", replaces, 1, "path"),
        Opener("Tokenizer.from_file", reads, 0, "path"),
        Opener("Tokenizer.train", reads, 1, "files"),
        Opener("models.Model.save", None, 1, "folder"),
        *(
            Opener(f"models.{model}.{method}", reads, position, keyword)
            for model in ("BPE", "WordLevel", "WordPiece")
            for method in ("from_file", "read_file")
            for position, keyword in enumerate(("vocab", "merges") if model == "BPE" else ("vocab",))
        ),
    ),
    "sentencepiece": (Opener("SentencePieceProcessor.LoadFromFile", reads, 1),),
    "sqlite3": (Opener("connect", database, 0, "database"),),
    "dbm.gnu": (Opener("open", by_mode(1)),),
    "h5py": (Opener("File.__init__", by_mode(2), 1, "name"),),
    "lmdb": (Opener("open", lmdb_environment, 0, "path"),),
    "pyarrow": (
        Opener("memory_map", by_mode(1), 0, "path"),
        Opener("OSFile", by_mode(1), 0, "path"),
        Opener("output_stream", replaces, 0, "source"),
        Opener("input_stream", reads, 0, "source"),
    ),
    "pyarrow.parquet": (
        Opener("ParquetWriter.__init__", replaces, 1, "where"),
        Opener("ParquetFile.__init__", reads, 1, "source"),
        Opener("read_table", reads, 0, "source"),
        Opener("ParquetDataset.__init__", reads, 1, "path_or_paths"),
        Opener("write_to_dataset", fills, 1, "root_path"),
    ),
    "pyarrow.dataset": (Opener("write_dataset", fills, 1, "base_dir"), Opener("dataset", reads, 0, "source")),
    "pyarrow.csv": (
        Opener("write_csv", replaces, 1, "output_file"),
        Opener("read_csv", reads, 0, "input_file"),
    ),
    "pyarrow.json": (Opener("read_json", reads, 0, "input_file"),),
    "pyarrow.feather": (
        Opener("write_feather", replaces, 1, "dest"),
        Opener("read_table", reads, 0, "source"),
    ),
    "pyarrow.ipc": (
        *(Opener(f"RecordBatch{kind}Writer.__init__", replaces, 1, "sink") for kind in ("File", "Stream")),
        *(Opener(f"RecordBatch{kind}Reader.__init__", reads, 1, "source") for kind in ("File", "Stream")),
    ),
    "cv2": (
        Opener("imwrite", replaces, 0, "filename"),
        Opener("imread", reads, 0, "filename"),
        Opener("imwritemulti", replaces, 0, "filename"),
        Opener("imreadmulti", reads, 0, "filename"),
        Opener("VideoWriter", replaces, 0, "filename"),
        Opener("VideoCapture", reads, 0, "filename"),
    ),
    "soundfile": (Opener("SoundFile.__init__", by_mode(2), 1, "file"),),
    "torchvision.io.image": (
        Opener("write_file", replaces, 0, "filename"),
        Opener("read_file", reads, 0, "path"),
    ),
    "subprocess": (Opener("Popen.__init__", enters, 10, "cwd"), Opener("Popen.__init__", runs, 1, "args")),
}


def redirect_library(layer: Layer, name: str, module: ModuleType) -> None:
    substitutes = {}
    for opener, owner, attribute in _present(OPENERS[name], module):
        original = getattr(owner, attribute)
        call = (
            functools.partial(_call_in_layer, layer, opener, original)
            if opener.use
            else functools.partial(_call_in_scratch_folder, opener, original)
        )
        if not isinstance(owner, type):
            substitutes[original] = substitute(original, call)
            setattr(owner, attribute, substitutes[original])
        elif opener.position:
            setattr(owner, attribute, _as_method(original, call))
        else:
            setattr(owner, attribute, staticmethod(call))
    # torch looks its own up at each call, and has a thousand modules.
    if name != "torch":
        replace_everywhere(substitutes, name)


def _present(openers: Sequence[Opener], module: ModuleType) -> Iterator[tuple[Opener, Any, str]]:
    """Releases of a library differ. What one lacks, the program cannot call."""
    for opener in openers:
        *owners, attribute = opener.name.split(".")
        with contextlib.suppress(AttributeError):
            owner = functools.reduce(getattr, owners, module)
            getattr(owner, attribute)
            yield opener, owner, attribute


def _as_method(original: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: call(*args, **kwargs))


def _call_in_layer(layer: Layer, opener: Opener, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = Call(list(args), kwargs)

    def placed(path: Any) -> Any:
        if type(path) in (list, tuple):
            return type(path)(map(placed, path))
        is_path = isinstance(path, str | bytes | os.PathLike) and not _URL.match(os.fsdecode(path))
        return opener.use(layer, os.fsdecode(path), call) if is_path and opener.use else path

    call.put(opener.position, opener.keyword, placed(call.get(opener.position, opener.keyword)))
    return original(*call.args, **call.kwargs)


def _call_in_scratch_folder(opener: Opener, original: Any, /, *args: Any, **kwargs: Any) -> list[str]:
    """To fill the folder in the layer would copy all that it holds, and it is often the whole project."""
    call = Call(list(args), kwargs)
    folder = call.get(opener.position, opener.keyword)
    with tempfile.TemporaryDirectory() as scratch:
        call.put(opener.position, opener.keyword, scratch)
        files = original(*call.args, **call.kwargs)
        return [shutil.copyfile(file, os.path.join(folder, os.path.basename(file))) for file in files]
