"""Ties a watcher to one process of a launched program."""

from __future__ import annotations

import _sitebuiltins
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ..session import Session, loader_worker, rank
from .options import Options
from .watcher import Watcher

_ERROR_CARRIERS = (
    ("concurrent.futures.process", "_ExceptionWithTraceback"),
    ("multiprocessing.pool", "ExceptionWithTraceback"),
)


def watch_program(session: Session) -> None:
    def between_steps(enough: bool) -> None:
        if session.should_stop() or enough:
            watcher.finish(stopped=True)
            session.halt("steps" if enough else "asked")

    watcher = attach(session, Options(**session.launch.details), between_steps)


def attach(session: Session, options: Options, between_steps: Callable[[bool], None]) -> Watcher:
    def send(kind: str, **members: object) -> None:
        session.send(kind, rank=rank(), worker=loader_worker(), **members)

    def exiting() -> None:
        watcher.finish(getattr(sys, "last_value", None))

    def thread_failed(arguments: Any) -> None:
        watcher.note_failure(arguments.exc_value)
        previous(arguments)

    watcher = Watcher(options, send, session.launch.gpu_name, between_steps)
    watcher.start(session.after_import, fresh=True)
    previous, threading.excepthook = threading.excepthook, thread_failed
    session.at_exit.callback(exiting)
    # These run before any of `atexit`'s. It is too late for one if an exit handler imports torch.
    with contextlib.suppress(RuntimeError):
        vars(threading)["_register_atexit"](watcher.tell, "exit_began")
    # No hook is told of a `SystemExit`.
    for owner, name in ((sys, "exit"), (os, "_exit"), (_sitebuiltins.Quitter, "__call__")):
        setattr(owner, name, _noting_failure(getattr(owner, name), watcher))
    # Unlike `atexit`, this also runs in a process of `multiprocessing`.
    session.after_import("multiprocessing.process", lambda module: _after_run(module, watcher))
    # A pool's worker hands its error to the parent, which knows neither the line nor the tensors.
    for pool, carrier in _ERROR_CARRIERS:
        session.after_import(pool, functools.partial(_note_carried_errors, carrier, watcher))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=watcher.start_afresh)
    return watcher


def _noting_failure(leave: Any, watcher: Watcher) -> Any:
    @functools.wraps(leave)
    def note_and_leave(*args: Any, **kwargs: Any) -> Any:
        watcher.note_failure(sys.exc_info()[1], fatal=False)
        return leave(*args, **kwargs)

    # A built-in function is not bound when a class has it.
    return note_and_leave if type(leave) is FunctionType else staticmethod(note_and_leave)


def _note_carried_errors(name: str, watcher: Watcher, pool: Any) -> None:
    carrier = getattr(pool, name)
    carrier.__init__ = _noting_failure(carrier.__init__, watcher)


def _after_run(module: Any, watcher: Watcher) -> None:
    bootstrap = module.BaseProcess._bootstrap

    def bootstrap_watched(process: Any, *args: Any, **kwargs: Any) -> Any:
        # A subclass has its own.
        run = process.run

        def run_and_finish() -> None:
            del process.run
            try:
                run()
            except BaseException as error:
                watcher.finish(error)
                raise
            watcher.finish()

        process.run = run_and_finish
        return bootstrap(process, *args, **kwargs)

    module.BaseProcess._bootstrap = bootstrap_watched
    if module.parent_process():
        # It has imported torch only now, when it is already running.
        finalize = sys.modules["multiprocessing.util"].Finalize
        finalize(None, lambda: watcher.finish(sys.exc_info()[1]), exitpriority=0)
