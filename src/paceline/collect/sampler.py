"""The loop that acts, steps and records."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from paceline.collect.quota import EvenQuota, PooledQuota, Unit
from paceline.collect.table import Table
from paceline.data.layout import MisfitError
from paceline.data.masks import MASK
from paceline.data.recorder import Lanes, Recorder
from paceline.data.seeds import streams
from paceline.data.spaces import Spaces
from paceline.envs.copies import Copies
from paceline.envs.group import Info
from paceline.errors import HaltedError, log

BatchMode = Literal["truncate_episodes", "complete_episodes"]

# Where whole episodes are needed, an environment with no time limit could otherwise run for ever.
LONGEST_EPISODE = 100_000


class Actor(Protocol):
    spaces: Spaces

    def seed(self, streams: list[int]) -> None: ...

    def reset_episode(self, lane: int) -> None: ...

    def act(self, rows: Mapping[str, np.ndarray], lanes: Lanes) -> tuple[Any, Any, Any]: ...


class Sample(NamedTuple):
    rows: np.ndarray
    returns: list[float]
    lengths: list[int]
    infos: list[Info]  # One for each row, if the copies keep them.
    reset_infos: dict[int, Info]  # By episode.
    lost: Collection[int] = ()  # Episodes that a fault cut short. They count in no statistics.
    games: Any = None  # From a `Table`. Then `rows` has one for each step of the whole game, if any are kept.
    stale: Collection[int] = ()  # Copies whose policy was too old to learn from. They still count in statistics.

    def timely(self, rows: np.ndarray, copies: int) -> np.ndarray:
        return rows[~np.isin(rows["lane"] % copies, list(self.stale))] if self.stale else rows


class Sampler:
    """With `wait_for`, it acts as soon as that many copies are ready, and the others go on stepping meanwhile."""

    def __init__(
        self,
        copies: Copies,
        actor: Actor,
        batch_mode: BatchMode,
        *,
        keep_rows: bool = True,
        keep_raw: bool = True,
        wait_for: int | None = None,
    ) -> None:
        self.copies, self.actor, self.batch_mode, self._wait_for = copies, actor, batch_mode, wait_for
        self.recorder = Recorder(actor.spaces, copies.count, keep_rows=keep_rows, keep_raw=keep_raw)
        self._masks, self._table = actor.spaces.view.masks, actor if isinstance(actor, Table) else None
        copies.masks = actor.spaces.view.info_masks
        self.every_lane = list(range(copies.count))
        self.between_episodes = set(self.every_lane)
        self._unused = self.recorder.state()
        self._warned = False

    def seed(self, seed: int, purpose: str, *numbers: int) -> None:
        """Starts over, dropping any episode in progress."""
        self.copies.seed(streams(seed, f"{purpose} env", numbers, self.copies.count, self.copies.offset))
        self.start_over(seed, purpose, *numbers)

    def start_over(self, seed: int, purpose: str, *numbers: int, begun: int = 0) -> None:
        """All but the copies. `begun` episodes have their numbers already."""
        self.actor.seed(streams(seed, f"{purpose} act", numbers, self.copies.count, self.copies.offset))
        self.recorder.restore((self._unused[0], begun))
        self.between_episodes = set(self.every_lane)

    def sample(self, count: int, unit: Unit = "steps") -> Sample:
        copies, whole = self.copies, unit == "episodes" or self.batch_mode == "complete_episodes"
        pooled = not whole and (copies.lockstep or self._wait_for)
        quota = PooledQuota(self.every_lane, count) if pooled else EvenQuota(self.every_lane, count, unit, whole)
        self._limited = whole and not copies.has_time_limit
        self._infos, self._reset_infos = list[Info](), dict[int, Info]()
        self._stepping, self._lost = set[int](), set[int]()
        try:
            while lanes := quota.active:
                if copies.halted:
                    raise HaltedError
                if self._wait_for:
                    room = None if quota.room is None else quota.room - len(self._stepping)
                    lanes = [lane for lane in lanes if lane not in self._stepping][:room]
                elif copies.lockstep and lanes is not self.every_lane:
                    self.recorder.muted, lanes = set(self.every_lane).difference(lanes), self.every_lane
                quota.count(*self._step(lanes, quota.going_on))
        except BaseException:
            copies.group.interrupt()
            raise
        finally:
            self.between_episodes |= self.recorder.muted
            self.recorder.muted = set()
        recording = self.recorder.take()
        for episode in self._lost:
            recording.rows["truncated"][np.flatnonzero(recording.rows["episode"] == episode)[-1:]] = True
        games = self._table and self._table.take(self._lost)
        return Sample(*recording, self._infos, self._reset_infos, self._lost, games)

    def abandon(self, lanes: Collection[int]) -> None:
        """Gives up these lanes' episodes, which count in no statistics, and any rows not yet taken."""
        self.between_episodes.update(lanes)
        self.recorder.take()
        if self._table:
            self._table.take()

    def _step(self, active: list[int], going_on: bool) -> tuple[Sequence[int], list[int]]:
        """Gives the lanes that completed a step, and those whose episode ended."""
        copies, recorder = self.copies, self.recorder
        if self.between_episodes or copies.lost:
            active = self._start_episodes(active)
        lanes: Lanes = slice(None) if len(active) == copies.count else active
        action = recorder.open["action"][:0]
        if active:
            if self._masks:
                self._require_choices(self._masks, active)
            action, unit_action, log_prob = self.actor.act(recorder.open, lanes)
            recorder.acted(lanes, action, unit_action, log_prob)
        stepped, rewards, observations, terminated, truncated, infos, masks = copies.step(
            active, action, self._wait_for, going_on=going_on
        )
        if self._wait_for:
            self._stepping = self._stepping.union(active).difference(stepped)
        ended = []
        if stepped:
            lanes = slice(None) if len(stepped) == copies.count else stepped
            if self._limited:
                truncated = self._cut_endless(lanes, terminated, truncated)
            if infos:
                self._infos += [info for lane, info in zip(stepped, infos, strict=True) if lane not in recorder.muted]
            ended = recorder.observed(lanes, rewards, observations, terminated, truncated, masks)
            if self._table:
                self._table.observed(recorder.open, lanes, ended)
            self.between_episodes.update(ended)
        if copies.lost:
            self._cut_lost()
        return stepped, ended

    def _start_episodes(self, active: list[int]) -> list[int]:
        """Gives the lanes that can act now."""
        while True:
            self._cut_lost()
            for lane, observation, mask, info, _ in self.copies.reset(
                sorted(self.between_episodes.intersection(active)), self._wait_for
            ):
                self.actor.reset_episode(lane)
                self.recorder.started(lane, observation, mask)
                self.between_episodes.remove(lane)
                if self.copies.keep_infos:
                    self._reset_infos[self.recorder.open["episode"].item(lane)] = info
            if not self.copies.lost:
                return (
                    [lane for lane in active if lane not in self.between_episodes] if self.between_episodes else active
                )

    def _cut_lost(self) -> None:
        if lost := self.copies.lost:
            running = lost - self.between_episodes - self.recorder.muted
            self._lost.update(self.recorder.open["episode"].item(lane) for lane in running)
            self.between_episodes |= lost
            self._stepping -= lost
            lost.clear()

    def _require_choices(self, masks: Any, active: list[int]) -> None:
        given = self.recorder.open["view"][MASK][active]
        if (unusable := masks.unusable(given)).any():
            row = int(unusable.argmax())
            raise self.copies.locate(MisfitError(masks.describe_unusable(given[row])), active[row], "after step {}")

    def _cut_endless(self, lanes: Lanes, terminated: list[bool], truncated: list[bool]) -> list[bool]:
        lengths = self.recorder.open["t"][lanes].tolist()
        if max(lengths) + 1 < LONGEST_EPISODE:
            return truncated
        if not self._warned:
            self._warned = True
            warn_of_endless_episode(self.copies.source.name)
        flags = zip(lengths, terminated, truncated, strict=True)
        return [cut or (length + 1 >= LONGEST_EPISODE and not ended) for length, ended, cut in flags]


def warn_of_endless_episode(name: str) -> None:
    log.warning(
        f"An episode of {name} reached {LONGEST_EPISODE:,} steps and was cut as truncated. "
        "Give the environment a time limit: max_episode_steps in env_kwargs, or Gymnasium's TimeLimit."
    )
