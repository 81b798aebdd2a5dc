"""Keeps a run's episodes: in files as it trains, or until the next evaluation's estimators have read them."""

from pathlib import Path
from typing import Any

from paceline.collect.callback import Callback
from paceline.data.episode import Episode
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError
from paceline.files.remote import is_url
from paceline.formats.blocks import BLOCK_BYTES, Block, block_of
from paceline.formats.dataset import Dataset
from paceline.train.folder import EPISODES

_BLOCKS_A_FILE = 4


class Keeping(Callback):
    """Training episodes, once they have ended."""

    def __init__(self) -> None:
        self.spaces: Spaces | None = None
        self._episodes: list[Episode] = []

    def on_episode_end(self, episode: Episode) -> None:
        if not episode.evaluating:
            self._episodes += block_of([episode]).episodes()  # Without its infos.

    def dataset(self) -> Dataset | None:
        spaces: Any = self.spaces
        return Dataset(self._episodes, spaces.observation, spaces.action) if self._episodes else None

    def clear(self) -> None:
        self._episodes = []

    def state(self) -> Any:
        return tuple(block_of(self._episodes)) if self._episodes else None

    def restore(self, state: Any) -> None:
        self._episodes = list(Block(*state).episodes()) if state else []


class Recording(Callback):
    """Each checkpoint ends a file, and a resumed run drops those after its checkpoint, so no episode is there twice."""

    def __init__(self, given: Any, out: Path | None) -> None:
        """`given` is true for the run's own folder, or another."""
        if is_url(given):
            raise PacelineError("To record to a URL, make it out, and set record=True.")
        folder = out and out / EPISODES if given is True else Path(given).expanduser().absolute()
        if folder is None:
            raise PacelineError("record=True needs a folder. Set out, or give record a folder of its own.")
        self.given = True if given is True else str(folder)
        self.kept, self._folder, self._written, self._bytes = Keeping(), folder, 0, 0
        self._resumed = False

    def require_unused(self) -> None:
        if not self._resumed and self._folder.exists() and (self._folder.is_file() or any(self._folder.iterdir())):
            raise PacelineError(f"{self._folder} is in use. Record to an empty folder.")

    def on_episode_end(self, episode: Episode) -> None:
        self.kept.on_episode_end(episode)
        self._bytes += 0 if episode.evaluating else episode.observations.nbytes + 500
        if self._bytes > _BLOCKS_A_FILE * BLOCK_BYTES:
            self.flush()

    def flush(self) -> int:
        """Gives how many files there are."""
        while self._resumed and (stale := sorted(x for x in self._folder.glob("part-*.parquet") if x >= self._next)):
            stale[-1].unlink()
        if dataset := self.kept.dataset():
            dataset.write(self._next)
            self.kept.clear()
            self._written, self._bytes = self._written + 1, 0
        return self._written

    def start_over(self) -> None:
        self.kept, self._written, self._bytes, self._resumed = Keeping(), 0, 0, False

    def resume(self, written: int) -> None:
        self._written, self._resumed = written, True

    @property
    def _next(self) -> Path:
        return self._folder / f"part-{self._written:08d}.parquet"
