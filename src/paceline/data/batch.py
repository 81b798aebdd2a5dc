"""Collected rows as flat columns: what callbacks and collectors hand to users."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from paceline.data.masks import MASK
from paceline.data.recorder import masks_of
from paceline.errors import PacelineError, suggest
from paceline.settings import checked

Columns = dict[str, np.ndarray]

DEFAULT_POLICY = "default"
_RECORDED = (
    *("observation", "action", "reward", "next_observation", "terminated", "truncated", "log_prob"),
    *("t", "episode"),
)


class Batch:
    """One row for each action, in (step, copy) order, as `policies[name][column]`; with one policy, `batch[column]`.

    The column `step` numbers the batch's environment steps from 0.
    """

    def __init__(self, policies: Mapping[str, Columns], env_steps: int) -> None:
        self.policies = dict(policies)
        self.env_steps = env_steps

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        """A copy of the recorder's rows."""
        columns = {name: rows[name].copy() for name in _RECORDED}
        columns |= {"env": rows["lane"].copy(), "agent": np.zeros(len(rows), np.int64), "step": np.arange(len(rows))}
        if (masks := masks_of(rows)) is not None:
            columns[MASK] = masks
        return cls({DEFAULT_POLICY: columns}, len(rows))

    @classmethod
    def concat(cls, batches: Iterable["Batch"]) -> Self:
        pieces: dict[str, list[Columns]] = {}
        env_steps = 0
        for batch in batches:
            for name, columns in batch.policies.items():
                pieces.setdefault(name, []).append(columns | {"step": columns["step"] + env_steps})
            env_steps += batch.env_steps
        joined = {
            name: {column: np.concatenate([piece[column] for piece in parts]) for column in parts[0]}
            for name, parts in pieces.items()
        }
        return cls(joined, env_steps)

    @property
    def agent_steps(self) -> int:
        return sum(len(columns["step"]) for columns in self.policies.values())

    def timeslices(self, k: int) -> list["Batch"]:
        """Copies of each `k` environment steps; the last may be shorter. Each has only the policies with rows in it."""
        k = checked("The length of a time slice", k, int, at_least=1)
        starts = range(0, self.env_steps, k)
        slices = [Batch({}, min(k, self.env_steps - start)) for start in starts]
        for name, columns in self.policies.items():
            edges = np.searchsorted(columns["step"], [*starts, self.env_steps]).tolist()
            for piece, start, first, end in zip(slices, starts, edges, edges[1:], strict=False):
                if first < end:
                    piece.policies[name] = {column: values[first:end].copy() for column, values in columns.items()}
                    piece.policies[name]["step"] -= start
        return slices

    def __len__(self) -> int:
        return self.env_steps

    def __contains__(self, column: str) -> bool:
        return column in self._only_policy()

    def __getitem__(self, column: str) -> np.ndarray:
        if column not in (columns := self._only_policy()):
            raise KeyError(f"A batch has no column {column!r}. {suggest(column, columns)}")
        return columns[column]

    def __setitem__(self, column: str, values: Any) -> None:
        self._only_policy()[column] = np.asarray(values)

    def __repr__(self) -> str:
        return f"Batch(env_steps={self.env_steps}, agent_steps={self.agent_steps}, policies={list(self.policies)})"

    def _only_policy(self) -> Columns:
        if len(self.policies) != 1:
            raise PacelineError(f"This batch has the policies {list(self.policies)}. Use batch.policies[name][column].")
        return next(iter(self.policies.values()))
