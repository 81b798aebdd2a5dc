"""A run's folder: its config, policies and checkpoints, and who may write to it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from paceline.errors import PacelineError
from paceline.files.archive import FORMAT_VERSIONS, PARTIAL, read_archive, refuse_newer, replacing, write_archive
from paceline.files.plain import Arrays, decode, encode
from paceline.files.remote import Mirror, is_url, naming, shown
from paceline.settings import Settings, setting

RESULTS = ("metrics.jsonl", "metrics.csv", "best", "last", "checkpoints", "tensorboard")
INIT, EPISODES = "init", "episodes"


@dataclass(frozen=True)
class Checkpoints(Settings):
    """Checkpoints are also written when training starts, stops or is interrupted."""

    every_seconds: float = setting(300.0, "seconds between checkpoints", at_least=0)
    keep: int = setting(2, "how many of the latest to keep", at_least=1)


class RunFolder:
    """For a URL, `path` is a temporary copy, and `publish` brings the URL up to date with it."""

    def __init__(self, path: str | PathLike[str]) -> None:
        if not isinstance(path, str | PathLike) or not str(path):
            raise PacelineError(f"out must be the path or URL of a folder, got {path!r}.")
        self._mirror = Mirror(str(path)) if is_url(path) else None
        # A later change of directory must not move the run.
        self.path = self._mirror.folder if self._mirror else Path(path).expanduser().absolute()
        if blocker := next((each for each in (self.path, *self.path.parents) if each.is_file()), None):
            raise PacelineError(f"{blocker} is a file, and a run needs a folder. Choose another.")
        self._lock = FileLock(self.path / ".lock", thread_local=False)
        self._seen = self._fingerprint()

    @classmethod
    def of(cls, out: Any) -> "RunFolder":
        return out if isinstance(out, cls) else cls(out)

    def __str__(self) -> str:
        return shown(self._mirror.url) if self._mirror else str(self.path)

    def publish(self) -> None:
        """A checkpoint goes after the logs that it counts on, and before the policies that count on it."""
        if self._mirror:
            self._mirror.push(lambda name: {"checkpoints": 1, "best": 2, "last": 2}.get(name.partition("/")[0], 0))

    def holds_run(self) -> bool:
        return any((self.path / name).exists() for name in ("config.json", *RESULTS))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held while training or saving, so that an idle trainer does not block another from resuming."""
        outermost = not self._lock.is_locked
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
        except Timeout:
            raise PacelineError(f"Another run is using {self}. Stop it, or choose another out.") from None
        except OSError as error:
            raise PacelineError(f"Cannot write to {self}: {error.strerror}. Choose another out.") from error
        try:
            if outermost and self._fingerprint() != self._seen:
                raise PacelineError(
                    f"Another trainer has written to {self} since this one did. Carry on with Trainer.resume."
                )
            try:
                yield
            finally:
                self._seen = self._fingerprint()
        finally:
            self._lock.release()

    def read_config(self) -> dict[str, Any]:
        file = self.path / "config.json"
        if not file.is_file():
            raise PacelineError(f"{self} holds no paceline run to resume: it has no config.json. Check the path.")
        try:
            config = json.loads(file.read_bytes())
            version = int(config["paceline_run"])
        except (ValueError, KeyError, TypeError) as error:
            raise PacelineError(
                f"{self}/config.json is damaged, or is not from a paceline run ({error}). "
                "Restore it, or choose another out."
            ) from error
        refuse_newer(file, "run", version)
        return config

    def write_config(self, config: dict[str, Any]) -> None:
        with replacing(self.path / "config.json") as partial:
            partial.write_text(json.dumps({"paceline_run": FORMAT_VERSIONS["run"]} | config, indent=2) + "\n")

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        files = (self.path / "checkpoints").glob("*.safetensors")
        return sorted((file for file in files if file.stem.isdigit()), key=lambda file: int(file.stem))

    def policy_files(self, which: str) -> list[Path]:
        """`best` or `last`, or with several policies the files in it."""
        place = self.path / which
        return [place] if place.is_file() else sorted(place.glob("[!.]*"))

    def set_best_aside(self, change: int) -> None:
        names = (f"best-before-change-{change}" + f"-{again}" * (again > 1) for again in count(1))
        if (best := self.path / "best").exists():
            best.rename(next(path for name in names if not (path := self.path / name).exists()))

    def write_checkpoint(self, steps: int, state: dict[str, Any], keep: int) -> None:
        arrays: Arrays = {}
        header = encode(state, arrays)
        write_archive(self.path / "checkpoints" / f"{steps:012d}.safetensors", "checkpoint", header, arrays)
        for old in self.checkpoints()[:-keep]:
            old.unlink()

    def read_checkpoint(self) -> dict[str, Any] | None:
        """The latest, or None if the run stopped before it had anything to keep."""
        if not (files := self.checkpoints()):
            if (self.path / "last").exists():
                raise PacelineError(f"{self} has policies but no checkpoint to resume from. Choose another out.")
            return None
        try:
            with naming(self.path, str(self)):
                return decode(*read_archive(files[-1], "checkpoint"))
        except PacelineError as error:
            if len(files) > 1 and "damaged" in str(error):
                raise PacelineError(f"{error} Or move it away, to resume from step {int(files[-2].stem):,}.") from None
            raise

    def remove_partial_files(self) -> None:
        """Those that a killed process left."""
        for folder in (self.path / name for name in ("", "checkpoints", "best", "last")):
            for partial in folder.glob(f".*{PARTIAL}"):
                shutil.rmtree(partial)

    def set_aside(self) -> None:
        """Moves the run into a subfolder, so that a new one can start and nothing is lost."""
        aside = next(path for number in count(1) if not (path := self.path / f"before-reset-{number}").exists())
        aside.mkdir()
        for name in (*RESULTS, *(each.name for each in self.path.glob("best-before-*")), INIT, EPISODES, "config.json"):
            if (self.path / name).exists():
                (self.path / name).rename(aside / name)
        self.publish()

    def _fingerprint(self) -> list[tuple[int, int]]:
        files = (self.path / "config.json", *self.checkpoints()[-1:])
        return [(status.st_ino, status.st_mtime_ns) for file in files if file.exists() and (status := file.stat())]
