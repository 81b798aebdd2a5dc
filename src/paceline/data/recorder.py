"""Turns what lanes did and saw, in any order and for any subset of lanes, into rows."""

from typing import Any, NamedTuple

import numpy as np

from paceline.data.spaces import Spaces

Lanes = slice | list[int]


class Recording(NamedTuple):
    """The rows that closed, in that order, and the raw return and length of each episode that ended."""

    rows: np.ndarray
    returns: list[float]
    lengths: list[int]


class Recorder:
    """Each lane has one open row. `acted` fills it in, and the lane's next observation closes it."""

    def __init__(self, spaces: Spaces, lanes: int, *, keep_rows: bool = True) -> None:
        self.keep_rows = keep_rows
        fields = [
            ("observation", spaces.observations.dtype),
            ("next_observation", spaces.observations.dtype),
            ("action", spaces.actions.dtype),
            ("unit_action", spaces.actions.unit_dtype),
            *((name, np.dtype(np.float64)) for name in ("log_prob", "reward", "return")),
            *((name, np.dtype(np.int64)) for name in ("t", "episode", "lane")),
            *((name, np.dtype(bool)) for name in ("terminated", "truncated")),
        ]
        self.dtype = np.dtype(fields)
        rows = np.zeros(lanes, self.dtype)
        rows["lane"] = np.arange(lanes)
        self.open = {name: rows[name] for name, _ in fields}
        # NumPy copies opaque bytes many times faster than it copies a row field by field.
        self._open_bytes = rows.view(f"V{self.dtype.itemsize}")
        self._episodes, self._ones = 0, np.ones(lanes, np.int64)
        self._closed, self._returns, self._lengths = bytearray(), list[float](), list[int]()

    def started(self, lane: int, observation: Any) -> None:
        """A lane begins an episode."""
        row = self.open
        row["observation"][lane], row["episode"][lane] = observation, self._episodes
        row["t"][lane] = row["return"][lane] = 0
        self._episodes += 1

    def acted(self, lanes: Lanes, action: Any, unit_action: Any, log_prob: Any) -> None:
        row = self.open
        row["action"][lanes], row["unit_action"][lanes], row["log_prob"][lanes] = action, unit_action, log_prob

    def observed(self, lanes: Lanes, reward: Any, observation: Any, terminated: Any, truncated: Any) -> list[int]:
        """Closes the lanes' rows with all the reward since they acted. Returns the lanes whose episode ended."""
        row = self.open
        row["reward"][lanes], row["next_observation"][lanes] = reward, observation
        row["terminated"][lanes], row["truncated"][lanes] = terminated, truncated
        row["return"][lanes] = row["return"][lanes] + row["reward"][lanes]
        if self.keep_rows:
            self._closed += self._open_bytes[lanes].tobytes()
        row["observation"][lanes] = observation
        row["t"][lanes] = row["t"][lanes] + self._ones[lanes]
        if not (any(terminated) or any(truncated)):
            return []
        flags = zip(row["lane"][lanes].tolist(), terminated, truncated, strict=True)
        ended = [lane for lane, finished, cut in flags if finished or cut]
        for lane in ended:
            self._returns.append(row["return"].item(lane))
            self._lengths.append(row["t"].item(lane))
        return ended

    def take(self) -> Recording:
        """All that closed since the last call. Open rows carry on."""
        recording = Recording(np.frombuffer(self._closed, self.dtype), self._returns, self._lengths)
        self._closed, self._returns, self._lengths = bytearray(), [], []
        return recording

    def state(self) -> tuple[np.ndarray, int]:
        return self._open_bytes.copy(), self._episodes

    def restore(self, state: tuple[np.ndarray, int]) -> None:
        """Goes back to `state`, and forgets the rows not yet taken."""
        self._open_bytes[:], self._episodes = state
        self.take()
