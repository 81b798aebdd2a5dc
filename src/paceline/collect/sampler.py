"""The loop that acts, steps and records."""

from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from paceline.data.recorder import Lanes, Recorder
from paceline.data.seeds import stream
from paceline.envs.copies import Copies, Info
from paceline.errors import log

BatchMode = Literal["truncate_episodes", "complete_episodes"]

# Where whole episodes are needed, an environment with no time limit could otherwise run for ever.
LONGEST_EPISODE = 100_000


class Actor(Protocol):
    def seed(self, streams: list[int]) -> None: ...

    def reset_episode(self, lane: int) -> None: ...

    def act(self, observations: np.ndarray, lanes: Lanes) -> tuple[Any, Any, Any]: ...


class Sample(NamedTuple):
    rows: np.ndarray
    returns: list[float]
    lengths: list[int]
    infos: list[Info]  # One for each row, if the copies keep them.
    reset_infos: list[Info]  # One for each row that starts an episode.


class Sampler:
    """Each copy has an equal quota, so counts are exact and copies with short episodes are not favoured."""

    def __init__(self, copies: Copies, actor: Actor, batch_mode: BatchMode, *, keep_rows: bool = True) -> None:
        self.copies, self.actor, self.batch_mode = copies, actor, batch_mode
        self.recorder = Recorder(copies.spaces, copies.count, keep_rows=keep_rows)
        self.every_lane = list(range(copies.count))
        self.between_episodes = set(self.every_lane)
        self._unused = self.recorder.state()
        self._warned = False

    def seed(self, seed: int, purpose: str, *numbers: int) -> None:
        """Starts over, dropping any episode in progress."""
        self.copies.seed([stream(seed, f"{purpose} env", *numbers, lane) for lane in self.every_lane])
        self.actor.seed([stream(seed, f"{purpose} act", *numbers, lane) for lane in self.every_lane])
        self.recorder.restore(self._unused)
        self.between_episodes = set(self.every_lane)

    def sample(self, count: int, unit: Literal["steps", "episodes"] = "steps") -> Sample:
        """With `complete_episodes`, a copy that has taken its steps goes on to the end of its episode."""
        share, extra = divmod(count, len(self.every_lane))
        quota = [share + 1] * extra + [share] * (len(self.every_lane) - extra)
        active = self.every_lane if share else self.every_lane[:extra]
        whole = unit == "episodes" or self.batch_mode == "complete_episodes"
        limited = whole and not self.copies.has_time_limit
        self._infos, self._reset_infos, taken = list[Info](), list[Info](), 0
        while active:
            ended = self._step(active, limited)
            taken += 1
            if unit == "episodes":
                for lane in ended:
                    quota[lane] -= 1
                done = [lane for lane in ended if not quota[lane]]
            elif taken < share:
                continue
            else:
                done = [lane for lane in (ended if whole else active) if taken >= quota[lane]]
            if done:
                active = [] if len(done) == len(active) else sorted(set(active).difference(done))
        return Sample(*self.recorder.take(), self._infos, self._reset_infos)

    def abandon(self, lane: int) -> None:
        """Gives up a lane's episode. Its rows so far stand, and it counts in no statistics."""
        self.between_episodes.add(lane)

    def _step(self, active: list[int], limited: bool) -> list[int]:
        copies, recorder = self.copies, self.recorder
        if self.between_episodes:
            for lane in sorted(self.between_episodes.intersection(active)):
                self._start_episode(lane)
        lanes = slice(None) if active is self.every_lane else active
        action, unit_action, log_prob = self.actor.act(recorder.open["observation"], lanes)
        recorder.acted(lanes, action, unit_action, log_prob)
        rewards, observations, terminated, truncated, infos = copies.step(active, action)
        if limited:
            truncated = self._cut_endless(lanes, terminated, truncated)
        self._infos += infos
        ended = recorder.observed(lanes, rewards, observations, terminated, truncated)
        self.between_episodes.update(ended)
        return ended

    def _start_episode(self, lane: int) -> None:
        observation, info = self.copies.reset(lane)
        self.actor.reset_episode(lane)
        self.recorder.started(lane, observation)
        self.between_episodes.remove(lane)
        self._reset_infos.append(info)

    def _cut_endless(self, lanes: Lanes, terminated: list[bool], truncated: list[bool]) -> list[bool]:
        lengths = self.recorder.open["t"][lanes].tolist()
        if max(lengths) + 1 < LONGEST_EPISODE:
            return truncated
        if not self._warned:
            self._warned = True
            log.warning(
                f"An episode of {self.copies.source.name} reached {LONGEST_EPISODE:,} steps and was cut as truncated. "
                "Give the environment a time limit: max_episode_steps in env_kwargs, or Gymnasium's TimeLimit."
            )
        flags = zip(lengths, terminated, truncated, strict=True)
        return [cut or (length + 1 >= LONGEST_EPISODE and not ended) for length, ended, cut in flags]
