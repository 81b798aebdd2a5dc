"""A remote sampler's own side: some of the run's copies, and the same `Sampler` as would step them locally."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.lib.recfunctions import require_fields

from paceline.cluster.briefing import Brief, Follower
from paceline.collect.resumable import ResumableSampler
from paceline.collect.sampler import BatchMode, Sample
from paceline.collect.table import Table
from paceline.data.trajectory import arrange, ranks_in_lanes, to_trajectory
from paceline.envs.copies import Copies, Placement
from paceline.envs.worker import unpack_source
from paceline.maths.compiling import jit
from paceline.policy.acting import PolicyActor
from paceline.policy.policy import Exploring

# Of a whole game's rows that nobody watches, only these are needed to put samples together.
_BARE = np.dtype([(name, np.int64) for name in ("t", "episode", "lane")] + [("terminated", bool), ("truncated", bool)])


class Piece(NamedTuple):
    """One sampler's part of a round, with its own numbers for lanes, episodes and steps."""

    sample: Sample
    ranks: np.ndarray  # Each row's place among its copy's.
    lineups: list[Any] | None  # In a game, each copy's latest.


class Station:
    def __init__(self, packed: bytes, copies: range, keep_infos: bool) -> None:
        self._copies = Copies(unpack_source(packed), Placement(len(copies)), keep_infos=keep_infos, offset=copies.start)
        self._scorers: dict[Any, Any] = {}
        self._marked: tuple[int, Any] = -1, None

    def spaces(self) -> Any:
        return self._copies.spaces

    def on_copies(self, method: str, *arguments: Any) -> Any:
        return getattr(self._copies, method)(*arguments)

    def on_sampler(self, method: str, *arguments: Any) -> Any:
        return getattr(self._sampler, method)(*arguments)

    def seat(self, brief: Brief, batch_mode: BatchMode, seed: int, keep_raw: bool) -> None:
        self._follower = Follower(self._copies, brief)
        self._sampler = ResumableSampler(self._copies, self._follower.actor, batch_mode, seed, keep_raw=keep_raw)

    def follow(self, brief: Brief) -> None:
        self._follower.follow(brief)

    def sample(self, number: int, count: int, unit: Any, weights: Any, seed: tuple | None) -> Piece:
        """`number` is the round's, for `rewind`."""
        self._follower.take_up(*weights)
        if seed:
            self._sampler.sampler.seed(*seed)
        self._marked, table = (number, self._sampler.mark()), self._follower.actor
        scorers = {name: partial(self._scored, own, own.carry) for name, own in self._follower.learners().items()}
        sample = self._sampler.sampler.sample(count, unit)
        ranks = ranks_in_lanes(sample.rows["lane"])
        if not isinstance(table, Table):
            return Piece(sample._replace(rows=scorers[""](sample.rows), returns=[], lengths=[]), ranks, None)
        sides = {name: scorers[name](rows) if name in scorers else rows for name, rows in sample.games.rows.items()}
        rows = sample.rows if self._copies.keep_infos else require_fields(sample.rows, _BARE)
        return Piece(sample._replace(rows=rows, games=sample.games._replace(rows=sides)), ranks, table.lineups)

    def rewind(self, number: int) -> None:
        if self._marked[0] == number:
            self._sampler.rewind(self._marked[1])

    def close(self) -> None:
        self._copies.close()

    def _scored(self, actor: PolicyActor, carry: Any, rows: np.ndarray) -> np.ndarray:
        """With their first errors, if the algorithm gives those. `carry` is from before them."""
        if (priorities := actor.priorities) is None:
            return rows
        if priorities not in self._scorers:
            self._scorers[priorities] = jit(lambda policy, fresh: priorities(policy, policy.paid(fresh)), "medium")
        ranks, carry = ranks_in_lanes(rows["lane"]), carry.carry if isinstance(carry, Exploring) else carry
        fresh = to_trajectory(*arrange(rows, actor.lanes, 8), actor.spaces)
        errors = self._scorers[priorities](actor.policy, fresh._replace(carry=jax.tree.map(lambda x: x[None], carry)))
        scored = require_fields(rows, [*((name, rows.dtype[name]) for name in rows.dtype.names or ()), ("error", "f4")])
        scored["error"] = np.asarray(errors)[ranks, rows["lane"]]
        return scored
