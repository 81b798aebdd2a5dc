"""What a logger is."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.data.report import Report


@dataclass(frozen=True)
class Run:
    id: str  # The same across resumes.
    out: Path | None
    settings: Mapping[str, Any]
    logged_steps: int  # Any row past this step was lost in a crash and will come again. -1 in a new run.

    def file(self, name: str) -> Path:
        return (self.out or Path()) / name


class Logger:
    """Override `write`, and any of the others."""

    def open(self, run: Run) -> None:
        """Once, before anything else."""

    def start(self, steps: int, goal: int) -> None:
        """As each call of `train` begins."""

    def write(self, report: Report) -> None:
        """After each round. `report.scalars()` has its figures by name."""

    def flush(self) -> None:
        """At each checkpoint."""

    def stop(self) -> None:
        """As each call of `train` ends."""

    def close(self) -> None:
        """When the trainer closes."""
