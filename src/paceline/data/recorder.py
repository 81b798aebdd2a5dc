"""Turns what lanes did and saw, in any order and for any subset of lanes, into rows."""

from typing import Any, NamedTuple

import numpy as np

from paceline.data.masks import MASK
from paceline.data.spaces import Spaces

Lanes = slice | list[int] | np.ndarray


class Recording(NamedTuple):
    """The rows that closed, in that order, and the raw return and length of each episode that ended."""

    rows: np.ndarray
    returns: list[float]
    lengths: list[int]


def view_columns(spaces: Spaces) -> tuple[str, str]:
    """Where a row has the policy's views from before and after its step."""
    return ("observation", "next_observation") if spaces.view.is_raw else ("view", "next_view")


def row_dtype(spaces: Spaces, *, raw: bool = True) -> np.dtype:
    """Raw observations that are not views come last, so that they can be left off where nobody reads them.

    In a game, `episode` is one agent's stay and `t` counts its own moves. `game` is the whole episode, where the
    move was at `turn`. `step` and `closed` number the run's steps at which it was made and its outcome seen.
    """
    in_game: list[Any] = [(name, np.int64) for name in ("game", "turn", "step", "closed")]
    in_game += [(name, np.float32, (spaces.team.state_width,)) for name in ("state", "next_state")]
    observations = [(name, spaces.observations.dtype) for name in ("observation", "next_observation")]
    return np.dtype(
        [
            *((name, spaces.view.layout.dtype) for name in view_columns(spaces)),
            ("action", spaces.actions.dtype),
            ("unit_action", spaces.actions.unit_dtype),
            *((name, np.dtype(np.float64)) for name in ("log_prob", "reward", "return")),
            *((name, np.dtype(np.int64)) for name in ("t", "episode", "lane")),
            *((name, np.dtype(bool)) for name in ("terminated", "truncated")),
            *(in_game if spaces.team.size else ()),
            *(observations if raw and not spaces.view.is_raw else ()),
        ]
    )


def masks_of(rows: np.ndarray) -> np.ndarray | None:
    """The mask that each row's action was chosen under."""
    masked = "view" in (rows.dtype.names or ()) and MASK in (rows["view"].dtype.names or ())
    return rows["view"][MASK] == 1 if masked else None


class Recorder:
    """Each lane has one open row. `acted` fills it in, and the lane's next observation closes it.

    The rows and episodes of the lanes in `muted` are not kept.
    """

    def __init__(self, spaces: Spaces, lanes: int, *, keep_rows: bool = True, keep_raw: bool = True) -> None:
        self.keep_rows, self.muted = keep_rows, set[int]()
        self._view = None if spaces.view.is_raw else spaces.view
        self.dtype, self._view_column = row_dtype(spaces, raw=keep_raw), view_columns(spaces)[0]
        self._rows, self._episodes = np.zeros(0, row_dtype(spaces)), 0
        self.widen(lanes)
        self._closed, self._returns, self._lengths = bytearray(), list[float](), list[int]()

    def widen(self, lanes: int) -> None:
        """Adds lanes, to make that many."""
        self._rows = rows = np.concatenate([self._rows, np.zeros(lanes - len(self._rows), self._rows.dtype)])
        rows["lane"], self._ones = np.arange(lanes), np.ones(lanes, np.int64)
        self.open = {name: rows[name] for name in rows.dtype.names or ()} | {"view": rows[self._view_column]}
        # NumPy copies opaque bytes many times faster than it copies a row field by field.
        self._open_bytes = rows.view(f"V{rows.itemsize}")
        self._kept_bytes = np.ndarray(lanes, f"V{self.dtype.itemsize}", self._open_bytes, strides=rows.strides)

    def started(self, lanes: int | np.ndarray, observation: Any, mask: Any = None, agent: Any = None) -> None:
        """One lane begins an episode, or an array of them. `mask` is the packed one from `info`."""
        row, first = self.open, self._episodes
        self._episodes += 1 if isinstance(lanes, int) else len(lanes)
        row["episode"][lanes] = first if isinstance(lanes, int) else np.arange(first, self._episodes)
        row["observation"][lanes] = observation
        row["t"][lanes] = row["return"][lanes] = 0
        if self._view:
            some = np.atleast_1d(lanes)
            masks = None if mask is None else np.atleast_2d(mask)
            row["view"][some] = self._view.first_rows(row["observation"][some], masks, agent)

    def open_rows(self, lanes: np.ndarray) -> np.ndarray:
        return self._kept_bytes[lanes].view(self.dtype)

    def acted(self, lanes: Lanes, action: Any, unit_action: Any, log_prob: Any) -> None:
        row = self.open
        row["action"][lanes], row["unit_action"][lanes], row["log_prob"][lanes] = action, unit_action, log_prob

    def observed(
        self, lanes: Lanes, reward: Any, observation: Any, terminated: Any, truncated: Any, masks: Any = None
    ) -> list[int]:
        """Closes the lanes' rows with all the reward since they acted. Returns the lanes whose episode ended."""
        row = self.open
        row["reward"][lanes], row["next_observation"][lanes] = reward, observation
        row["terminated"][lanes], row["truncated"][lanes] = terminated, truncated
        row["return"][lanes] = row["return"][lanes] + row["reward"][lanes]
        if self._view:
            row["next_view"][lanes] = view = self._view.following_rows(
                row["view"][lanes], observation, masks, row["unit_action"][lanes], row["reward"][lanes]
            )
        if self.keep_rows:
            kept = [lane for lane in row["lane"][lanes].tolist() if lane not in self.muted] if self.muted else lanes
            self._closed += self._kept_bytes[kept].tobytes()
        row["observation"][lanes] = observation
        if self._view:
            row["view"][lanes] = view
        row["t"][lanes] = row["t"][lanes] + self._ones[lanes]
        if not (any(terminated) or any(truncated)):
            return []
        flags = zip(row["lane"][lanes].tolist(), terminated, truncated, strict=True)
        ended = [lane for lane, finished, cut in flags if finished or cut]
        for lane in ended:
            if lane not in self.muted:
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
