"""One process's link to the parent: it reports through this, and learns when to stop."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import importlib.machinery
import json
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from .interception import pin_environment, report_shared_memory, report_temporary_folders
from .launch import OFFLINE, VISIBLE_GPUS, Launch
from .signals import patient_handlers
from .watchdog import is_saving, start_watchdog

_until_exit = contextlib.ExitStack()


def start(launch_path: str) -> None:
    launch = Launch.read(launch_path)
    session = Session(launch)
    session.send("start", rank=rank())
    _until_exit.enter_context(patient_handlers())
    if launch.is_trial:
        _start_trial(session)
    if launch.card:
        session.after_import("torch", lambda _: _part("gpu.start").simulate(launch.card, session))
    session.after_import("torch", session.torch_loaded)
    _part(launch.entry).start(session)


def _part(name: str) -> Any:
    """Each is loaded only where it is needed."""
    return importlib.import_module(f".{name}", __package__)


def _start_trial(session: Session) -> None:
    launch = session.launch
    start_watchdog(launch, session.send)
    report_shared_memory(session)
    pin_environment(OFFLINE if launch.pinned is None else {**OFFLINE, VISIBLE_GPUS: launch.pinned}, session)
    _part("trial.offline").go_offline(session)
    if not launch.allows_network:
        _part("trial.network").refuse_network(session)
    if launch.scratch:
        _part("trial.start").redirect_writes(launch.scratch, session)
    else:
        report_temporary_folders(session)


def rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    number = os.environ.get("RANK", "")
    return int(number) if number.isdigit() else None


def loader_worker() -> int | None:
    """The number of this process among a DataLoader's workers."""
    data = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    return int(worker.id) if worker else None


class Session:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._stop_path = launch.stop_path
        self._awaited: dict[str, list[Callable[[ModuleType], None]]] = {}
        # Both are process ids, so that a fork starts afresh.
        self._writer = self._stepper = 0
        self._file = -1
        self.before_halt: list[Callable[[], None]] = []
        # These come after all of the program's exit handlers, even those that are older than they are.
        self.at_exit = contextlib.ExitStack()
        atexit.register(self.at_exit.close)
        self._hook_imports()

    def send(self, kind: str, /, **members: object) -> None:
        """Events are lines of JSON in one file for each process, so that a crash loses none."""
        # A full disk, or a parent that has gone, is no reason to raise in the user's code.
        with contextlib.suppress(OSError):
            if self._writer != os.getpid():
                path = os.path.join(self.launch.folder, f"{os.getpid()}.events")
                self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                self._writer = os.getpid()
            os.write(self._file, json.dumps({"kind": kind, **members}).encode() + b"\n")

    def after_import(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        """Calls back once the program has imported the module. Nothing is imported on its behalf."""
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            self._awaited.setdefault(name, []).append(callback)

    def should_stop(self) -> bool:
        """To be asked at each step's boundary. If so, send what is left to say, and `halt`."""
        if not self.launch.is_trial:
            return False
        if self._stepper != os.getpid():
            # A worker that stopped would keep its parent from reaching the next step.
            if loader_worker() is not None:
                return False
            self._stepper = os.getpid()
            self.send("stepping", rank=rank())
        return os.path.exists(self._stop_path)

    def halt(self, why: str = "asked") -> NoReturn:
        """Wait here to be killed. The parent then stops the other processes too.

        Exiting would run `finally` blocks and exit handlers, here or in a peer that sees its connection
        close, and those may overwrite a checkpoint with a model of a few steps.
        """
        for last_words in self.before_halt:
            last_words()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        said = False
        while True:
            with contextlib.suppress(BaseException):
                if not said and not is_saving():
                    said = True
                    self.send("halt", why=why)
                time.sleep(0.05)

    def torch_loaded(self, torch: ModuleType) -> None:
        self.send("torch", version=str(torch.__version__))
        if self.launch.needs_gpu and not torch.cuda.device_count():
            self.halt("no GPU")
        _part("saved")

    def _hook_imports(self) -> None:
        loader: Any = importlib.machinery.SourceFileLoader
        execute = loader.exec_module

        def exec_module(loader: Any, module: ModuleType) -> None:
            name = module.__name__
            execute(loader, module)
            for callback in self._awaited.pop(name, ()):
                callback(module)

        loader.exec_module = exec_module
