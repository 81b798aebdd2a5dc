"""Replay in shards. Each is the usual `Replay`, for some of the lanes, and has its next draws ready."""

from collections import deque
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paceline.algorithms.base import Replayed
from paceline.cluster.fleet import Call, Fleet, Member
from paceline.data.trajectory import Trajectory
from paceline.maths import value_at
from paceline.maths.compiling import jit
from paceline.maths.random import as_key
from paceline.replay.ring import Replay

DRAWS_A_CALL = 16


class Shard:
    """A shard's own side, for one policy."""

    def __init__(self, replay: Replay, wanted: Replayed) -> None:
        def add(replay: Replay, rows: Trajectory, lanes: Any) -> Replay:
            def spread(column: Any) -> Any:
                wide = jnp.zeros((len(column), replay.reward.shape[1], *column.shape[2:]), column.dtype)
                return wide.at[:, lanes].set(column, mode="drop")

            return replay.add(jax.tree.map(spread, rows), wanted.alpha)

        def draw(replay: Replay, bits: Any, steps: Any) -> tuple[Trajectory, Any]:
            beta = value_at(wanted.beta, steps)
            return jax.vmap(lambda own: replay.sample(as_key(own), wanted.batch, wanted.length, beta))(bits)

        def prioritize(replay: Replay, index: Any, errors: Any) -> Replay:
            def one(number: Any, replay: Replay) -> Replay:
                return replay.prioritize(index[number], errors[number], wanted.alpha, held[number])

            held = replay.priorities.tree.levels[0].ravel()[index] > 0  # type: ignore[union-attr]
            return jax.lax.fori_loop(0, len(index), one, replay)

        self.replay, self._draw = jax.tree.map(np.array, replay), jit(draw, "medium")
        self._add, self._prioritize = (jit(each, "medium", donate_argnums=0) for each in (add, prioritize))

    def add(self, rows: Trajectory, lanes: np.ndarray) -> int:
        self.replay = self._add(self.replay, rows, lanes)
        return _rows_in(self.replay)

    def draw(self, bits: np.ndarray, steps: float) -> tuple[Trajectory, Any]:
        self.replay = jax.device_put(self.replay)
        return jax.device_get(self._draw(self.replay, bits, np.float32(steps)))

    def prioritize(self, index: np.ndarray, errors: np.ndarray) -> None:
        if self.replay.priorities:
            self.replay = self._prioritize(self.replay, index, errors)

    def whole(self) -> Replay:
        return jax.device_get(self.replay)


class Shelf:
    """What one actor holds: a shard for each policy."""

    def __init__(self) -> None:
        self._shards: dict[int, Shard] = {}

    def hold(self, key: int, replay: Replay, wanted: Replayed) -> None:
        self._shards[key] = Shard(replay, wanted)

    def __getattr__(self, method: str) -> Any:
        return lambda key, *arguments: getattr(self._shards[key], method)(*arguments)


class Shelves:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.replays = fleet, list[ShardedReplay]()
        fleet.on_loss = self._start_again
        for member in fleet.members:
            fleet.send(member, "start", Shelf, awaited=False)

    def _start_again(self, member: Member) -> str:
        self.fleet.send(member, "start", Shelf, awaited=False)
        self.fleet.session.lost["rows"] += (rows := sum(replay.empty(member) for replay in self.replays))
        return f"Its {rows:,} rows are gone."


class ShardedReplay:
    def __init__(self, shelves: Shelves, wanted: Replayed, seed: int) -> None:
        self._fleet, self._wanted, self._rng = shelves.fleet, wanted, np.random.default_rng(seed)
        self._owned: dict[Member, range] = {}
        shelves.replays.append(self)

    def hold(self, replay: Replay) -> None:
        lanes, members = replay.reward.shape[1], self._fleet.members[: replay.reward.shape[1]]
        self._owned = {
            x: range(x.number * lanes // len(members), (x.number + 1) * lanes // len(members)) for x in members
        }
        self._blank = replay.relaid(lambda store: np.zeros_like(store[:, :1]))
        self._rows, self._draws = dict[Member, int](), dict[Member, Call]()
        self._adding = {member: deque[Call]() for member in members}
        for member, own in self._owned.items():
            self._put(member, replay.relaid(lambda store, own=own: store[:, own.start : own.stop]))

    def whole(self) -> Replay:
        calls = {member: self._send(member, "whole") for member in self._owned if member.ready or member.life == 1}
        self._fleet.finish(calls.values())
        first, *rest = (
            (member in calls and calls[member].result()) or self._blank_for(member) for member in self._owned
        )
        return first.relaid(lambda *stores: np.concatenate(stores, axis=1), *rest)

    def empty(self, member: Member) -> int:
        """Starts a lost shard again. Gives the rows that it had."""
        if member not in self._owned:
            return 0
        rows = self._rows[member]
        self._draws.pop(member, None)
        self._adding[member].clear()
        self._put(member, self._blank_for(member))
        return rows

    def add(self, rows: Trajectory, lanes: np.ndarray) -> None:
        """It waits for a shard that is two rounds behind, and passes over one that has no node to run on."""
        self._fleet.poll()
        for member, own in self._owned.items():
            if not (mine := (own.start <= lanes) & (lanes < own.stop)).any():
                continue
            self._fleet.wait(lambda: self._behind(member) < 2 or not member.placed)  # noqa: B023
            if member.placed:
                self._adding[member].append(
                    self._send(member, "add", rows, np.where(mine, lanes - own.start, len(own)))
                )
            else:
                self._fleet.session.lost["rows"] += int(rows.valid[:, mine].sum())

    def draw(self, steps: int) -> tuple[Trajectory, tuple[Member, int, Any]] | None:
        """`DRAWS_A_CALL` batches from one shard, and where they came from. None if all are empty."""
        while True:
            for member in self._owned:
                if (self._behind(member) or self._rows[member]) and member not in self._draws:
                    self._ask(member, steps)
            if not (filled := [member for member in self._draws if self._rows[member]] or list(self._draws)):
                return None
            # In proportion to their rows, so that a shard that started again is not learned from over and over.
            sizes = np.array([self._rows[member] + 1 for member in filled])
            member = filled[self._rng.choice(len(filled), p=sizes / sizes.sum())]
            call = self._draws.pop(member)
            self._fleet.finish([call])
            if not call.lost:
                self._ask(member, steps)
                draws, index = call.result()
                return draws, (member, member.life, index)

    def prioritize(self, source: tuple[Member, int, Any], errors: Any) -> None:
        member, life, index = source
        if errors is not None and member.life == life:
            self._fleet.send(member, "prioritize", id(self), index, np.asarray(errors), awaited=False)

    def _ask(self, member: Member, steps: int) -> None:
        bits = self._rng.integers(2**32, size=(DRAWS_A_CALL, 2), dtype=np.uint32)
        self._draws[member] = self._send(member, "draw", bits, steps)

    def _behind(self, member: Member) -> int:
        while (adding := self._adding[member]) and adding[0].done:
            self._rows[member], member.failures = adding.popleft().result(), 0
        return len(adding)

    def _blank_for(self, member: Member) -> Replay:
        return self._blank.widened(len(self._owned[member]))

    def _put(self, member: Member, replay: Replay) -> None:
        self._rows[member] = _rows_in(replay)
        self._fleet.send(member, "hold", id(self), replay, self._wanted, awaited=False)

    def _send(self, member: Member, method: str, *arguments: Any) -> Call:
        return self._fleet.send(member, method, id(self), *arguments)


def _rows_in(replay: Replay) -> int:
    return int(np.asarray(replay.cursors)[1].sum())
