"""Writing a report to a file. It replaces only an empty file or an earlier report."""

from __future__ import annotations

import argparse
import errno
import os
import tempfile
from pathlib import Path

from torchmemlint.report.recognition import is_report
from torchmemlint.source.disk import MAX_FILE_BYTES

SOURCE_SUFFIXES = (".py", ".pyw", ".pyi", ".ipynb")


class ReportFile:
    """Once the program has made or changed the file, it is the program's. Methods raise OSError."""

    def __init__(self, path: str) -> None:
        self.is_stream = Path(path).is_char_device() or Path(path).is_fifo()
        self._file = Path(path if self.is_stream else os.path.realpath(path))
        # What it held when it was last ours.
        self._known = None if self.is_stream else self._replaceable()

    def save(self, content: bytes) -> None:
        if self.is_stream:
            self._file.write_bytes(content)
            return
        if (present := self._content()) not in (self._known, None):
            if present and self._known and present.startswith(self._known):
                self._blank_out(len(self._known))
            raise FileExistsError(
                errno.EEXIST, "something else has written to it, so it was kept", str(self._file)
            )
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.touch()
        # After a rename, a program that has it open as its log would write to a file without a name.
        with self._file.open("r+b") as file:
            file.write(content)
            file.truncate()
        self._known = content

    def _blank_out(self, length: int) -> None:
        """With a report at its start, the next run would take the program's file for one, and replace it."""
        with self._file.open("r+b") as file:
            file.write(b"\n".rjust(length))

    def _content(self) -> bytes | None:
        if not self._file.exists():
            return None
        if not self._file.is_file() or self._file.stat().st_size > MAX_FILE_BYTES:
            raise self._not_a_report()
        return self._file.read_bytes()

    def _replaceable(self) -> bytes | None:
        content = self._content()
        if content is None:
            # Only a real attempt tells, for root and on a network disk.
            tempfile.TemporaryFile(dir=next(each for each in self._file.parents if each.exists())).close()
        elif not is_report(content):
            raise self._not_a_report()
        elif not self._file.stat().st_mode & 0o222 or not os.access(self._file, os.W_OK):
            raise PermissionError(errno.EACCES, "the file is read-only", str(self._file))
        return content

    def _not_a_report(self) -> FileExistsError:
        return FileExistsError(errno.EEXIST, "not a report of torchmemlint", str(self._file))


def report_file(path: str) -> ReportFile:
    """An option's type. The path is tried now, since the run may take days."""
    if not path or path.endswith(("/", os.sep)) or os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"would overwrite the folder {path!r}; give it a file's name")
    # `-o train.py` is an easy slip.
    if path.lower().endswith(SOURCE_SUFFIXES):
        raise argparse.ArgumentTypeError(f"would overwrite {path!r}; a report needs a file of its own")
    try:
        return ReportFile(path)
    except FileExistsError as error:
        raise argparse.ArgumentTypeError(f"would overwrite {path!r}, which is {error.strerror}") from None
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {path!r}: {error.strerror}") from None
