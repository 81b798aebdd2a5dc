"""Collected rows as flat columns: what callbacks and collectors hand to users."""

from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any, NamedTuple, Self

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

    The column `step` numbers the batch's environment steps from 0. Agents that acted together share one.
    """

    __slots__ = ("__dict__", "env_steps", "policies")

    def __init__(self, policies: Mapping[str, Columns], env_steps: int) -> None:
        self.policies = dict(policies)
        self.env_steps = env_steps

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        """A copy of one agent's rows."""
        places = {"env": rows["lane"].copy(), "agent": np.zeros(len(rows), np.int64), "step": np.arange(len(rows))}
        return cls({DEFAULT_POLICY: columns_of(rows) | places}, len(rows))

    @classmethod
    def concat(cls, batches: Iterable["Batch"]) -> "Batch":
        pieces: dict[str, list[Columns]] = {}
        starts: dict[str, list[int]] = {}
        env_steps = 0
        for batch in batches:
            for name, columns in batch.policies.items():
                pieces.setdefault(name, []).append(columns)
                starts.setdefault(name, []).append(env_steps)
            env_steps += batch.env_steps
        joined = {}
        for name, parts in pieces.items():
            if other := next((part for part in parts if part.keys() != parts[0].keys()), None):
                raise PacelineError(f"Only some batches of {name!r} have {sorted(other.keys() ^ parts[0].keys())}.")
            columns = joined[name] = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            columns["step"] += np.repeat(starts[name], [len(part["step"]) for part in parts])
        return Batch(joined, env_steps)

    @property
    def agent_steps(self) -> int:
        return sum(len(columns["step"]) for columns in self.policies.values())

    def timeslices(self, k: int) -> list["Batch"]:
        """Copies of each `k` environment steps; the last may be shorter. Each has only the policies with rows in it."""
        k = checked("The length of a time slice", k, int, at_least=1)
        cut, starts = _Cut(k, []), np.arange(0, self.env_steps + k, k)
        for name, columns in self.policies.items():
            if (np.diff(columns["step"], prepend=0, append=self.env_steps - 1) < 0).any() and len(columns["step"]):
                raise PacelineError(f"The steps of {name!r} must be in order, from 0 to below {self.env_steps}.")
            own = {column: np.array(values) for column, values in columns.items()}
            edges, own["step"] = np.searchsorted(own["step"], starts).tolist(), own["step"] % k
            cut.policies.append((name, own, edges))
        slices: list[Batch] = list(map(_Slice, repeat(cut), range(len(starts) - 1)))
        if slices:
            slices[-1].env_steps = self.env_steps - starts.item(-2)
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


class _Cut(NamedTuple):
    """A private copy of a batch, which nothing changes."""

    k: int
    policies: list[tuple[str, Columns, list[int]]]  # With the row at which each slice starts.


class _Slice(Batch):
    """Its columns are copied out when first read, since a million slices have many millions of them."""

    __slots__ = ("_cut", "_number")

    def __init__(self, cut: _Cut, number: int) -> None:
        self._cut, self._number, self.env_steps = cut, number, cut.k

    def __reduce__(self) -> tuple[type, tuple]:
        return Batch, (self.policies, self.env_steps)

    def __getattr__(self, name: str) -> dict[str, Columns]:
        if name != "policies":
            raise AttributeError(f"A batch has no attribute {name!r}.")
        self.policies = {
            name: {column: values[first:end].copy() for column, values in columns.items()}
            for name, columns, edges in self._cut.policies
            if (first := edges[self._number]) < (end := edges[self._number + 1])
        }
        del self._cut
        return self.policies


def columns_of(rows: np.ndarray) -> Columns:
    """A copy of what users see of the recorder's rows."""
    masks = masks_of(rows)
    return {name: rows[name].copy() for name in _RECORDED} | ({} if masks is None else {MASK: masks})
