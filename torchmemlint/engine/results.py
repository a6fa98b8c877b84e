"""What checking a file or a project gives."""

from __future__ import annotations

from dataclasses import dataclass

from torchmemlint.findings import Finding


@dataclass(frozen=True)
class FileError:
    """Why a file could not be checked. The place is given where it is known."""

    path: str
    message: str
    line: int | None = None
    column: int | None = None
    cell: int | None = None


@dataclass(frozen=True)
class Report:
    """Findings and errors in the order of their paths, and how many files were checked."""

    findings: tuple[Finding, ...]
    errors: tuple[FileError, ...]
    files_checked: int


@dataclass(frozen=True)
class Analysis:
    """One file's unsuppressed findings from all rules, and what they depend on. Paths are absolute."""

    findings: tuple[Finding, ...] = ()
    error: FileError | None = None
    warnings: tuple[FileError, ...] = ()
    read: tuple[str, ...] = ()
    present: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    # False after a crash, which the next run may not meet.
    repeatable: bool = True

    def depends_on(self, path: str) -> bool:
        return path in self.read or path in self.present or path in self.absent
