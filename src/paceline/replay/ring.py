"""Replay as a ring for each lane, holding each observation once.

A row points to the slot of its observation, and its next observation is in the slot after. So an episode's final
observation takes a slot of its own, and a row is dropped when its slot is needed again. Stacks of frames are put
together again as they are drawn.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.data.trajectory import LEAST_ERROR, Trajectory
from paceline.errors import PacelineError
from paceline.maths.random import noise
from paceline.replay.hindsight import Hindsight
from paceline.replay.priorities import SumTree

# A row's slot and flags share one integer: each array costs time at every call.
_FIRST, _TERMINATED, _TRUNCATED, _SLOT = 1, 2, 4, 8


class Priorities(NamedTuple):
    tree: SumTree  # Of priority ** alpha, by row * lanes + lane.
    largest: Any  # The largest of those so far, which a new row gets.


@jax.tree_util.register_static
@dataclass(frozen=True)
class Reach:
    """How far before a drawn row its draw reads."""

    stack: int = 1  # Frames in a view, of which only the newest is stored.
    burn_in: int | None = None  # None with no memory.

    @property
    def rows(self) -> int:
        return self.stack - 1 + (self.burn_in or 0)


class Replay(NamedTuple):
    observation: Tree  # [slot, lane, ...]
    action: Tree  # [row, lane, ...]
    reward: Any
    marks: Any
    cursors: Any  # For each lane: the next row to write, the rows held, and the newest slot.
    priorities: Priorities | None
    age: Any  # With stacks, memory or hindsight: the steps of each row's episode before it.
    carry: Any  # Before each row, if it is stored.
    reach: Reach
    hindsight: Hindsight | None = None

    @classmethod
    def start(
        cls,
        spaces: Spaces,
        lanes: int,
        capacity: int,
        prioritized: bool,
        burn_in: int | None = None,
        carry: Tree = None,
        *,
        joint: bool = False,
        hindsight: Hindsight | None = None,
    ) -> Self:
        """`burn_in` is set for a policy with memory. `carry` is one agent's, if rows are to keep theirs.

        `joint` rows are a team's, and keep whole stacks of frames.
        """
        reach, layout = Reach(1 if joint else spaces.view.stack, burn_in), spaces.view.layout
        shape = (capacity // lanes + 1 + 2 * reach.rows, lanes)
        observation = newest_frames(layout.tree(layout.zeros(1)), reach)
        action = spaces.actions.unit_tree(np.zeros(1, spaces.actions.unit_dtype))
        if joint:
            size, width = spaces.team
            views, action, carry = jax.tree.map(
                lambda leaf: leaf[:, None].repeat(size, 1), (observation, action, carry)
            )
            status, state = np.zeros((1, size), np.int32), np.zeros((1, width), np.float32)
            observation = {"agents": views, "status": status, "state": state}
        age = None if reach == Reach() and not hindsight else np.zeros(1, np.int32)
        columns = (observation, action, np.zeros(1, np.float32), np.zeros(1, np.int32), age, carry)
        _require_memory(capacity, sum(leaf.nbytes for leaf in jax.tree.leaves(columns)))
        *stores, age, carry = jax.tree.map(lambda leaf: np.zeros(shape + leaf.shape[1:], leaf.dtype), columns)
        priorities = Priorities(SumTree.start(shape[0] * lanes), np.ones((), np.float32)) if prioritized else None
        return cls(*stores, np.zeros((3, lanes), np.int32), priorities, age, carry, reach, hindsight)  # type: ignore[call-arg]

    def widened(self, lanes: int) -> "Replay":
        """With empty lanes added, to make that many."""
        return self.relaid(
            lambda store: np.pad(store, [(0, 0), (0, lanes - store.shape[1])] + [(0, 0)] * (store.ndim - 2))
        )

    def relaid(self, change: Callable[..., np.ndarray], *others: "Replay") -> "Replay":
        """With other lanes, which `change` makes of each `[row, lane, ...]` array here and in `others`."""
        replays = (self, *others)
        result = jax.tree.map(change, *(each._replace(priorities=None) for each in replays))
        if not (known := [each.priorities for each in replays if each.priorities is not None]):
            return result
        masses = (
            np.ravel(own.tree.levels[0])[: each.reward.size].reshape(each.reward.shape)
            for own, each in zip(known, replays, strict=True)
        )
        largest = np.array(max(own.largest for own in known), np.float32)
        return result._replace(priorities=Priorities(SumTree.of(change(*masses).ravel()), largest))

    def add(self, trajectory: Trajectory, alpha: float = 1.0) -> "Replay":
        """A row gets the largest priority so far, unless it comes with an error."""
        views = (newest_frames(each, self.reach, 2) for each in (trajectory.observation, trajectory.next_observation))
        trajectory = trajectory._replace(
            observation=next(views),
            next_observation=next(views),
            carry=None if self.carry is None else trajectory.carry,
            error=None if trajectory.error is None else trajectory.error**alpha,
        )
        return jax.lax.scan(lambda replay, row: (replay._add_row(row), None), self, trajectory)[0]

    def sample(self, key: PRNGKeyArray, batch: int, length: int, beta: Any = 1.0) -> tuple[Trajectory, Array]:
        """`batch` runs of up to `length` consecutive rows as `[length, batch]`, and where they start.

        A run stops at its episode's end, except with memory, where that would leave short episodes mostly padding.
        """
        size, lanes = self.reward.shape
        cursor, held, _ = self.cursors
        weight = None
        if self.priorities is None:
            ends = jnp.cumsum(held)
            nth = (jax.random.bits(key, (batch,), jnp.uint32) % ends[-1].astype(jnp.uint32)).astype(jnp.int32)
            lane = jnp.searchsorted(ends, nth, side="right", method="compare_all" if lanes <= 64 else "scan_unrolled")
            row = (cursor[lane] - ends[lane] + nth) % size
        else:
            index, mass = self.priorities.tree.draw(noise(key, (len(self.priorities.tree.levels), batch)))
            row, lane = index // lanes, index % lanes
            # Unlike the paper, weights are scaled by the largest in the batch, not in the whole replay.
            weight = (mass.min() / mass) ** beta

        ahead = np.arange(length, dtype=np.int32)[:, None]
        rows = (row + ahead) % size
        marks = self.marks[rows, lane]
        first, valid, burn_in, carry = (marks & _FIRST) > 0, ahead < (cursor[lane] - row) % size, None, None
        if (lead := self.reach.burn_in) is None:
            valid &= jnp.cumsum(first & (ahead > 0), axis=0) == 0
        else:
            first, age, back = self.age[rows, lane] == 0, self.age[row, lane], np.arange(lead, 0, -1)[:, None]
            carry = _take(self.carry, (row - jnp.minimum(age, lead))[None] % size, lane)
            burn_in = (self.views((row - jnp.minimum(age, back)) % size, lane, 0), back <= age) if lead else None
        trajectory = Trajectory(
            self.views(rows, lane, 0),
            _take(self.action, rows, lane),
            self.reward[rows, lane],
            self.views(rows, lane, 1),
            first,
            (marks & _TERMINATED) > 0,
            (marks & _TRUNCATED) > 0,
            valid,
            weight,
            carry,
            burn_in,
        )
        if self.hindsight:
            trajectory = self.hindsight.relabelled(self, trajectory, row, lane, jax.random.fold_in(key, 1))
        return trajectory, row * lanes + lane

    def prioritize(
        self, index: Int[Array, " batch"], errors: Float[Array, " batch"], alpha: float, held: Any = True
    ) -> "Replay":
        """`held` is false for a row that has been dropped since it was drawn."""
        if self.priorities is None:
            return self
        mass = jnp.where(held, (jnp.abs(errors) + LEAST_ERROR) ** alpha, 0)
        tree, largest = self.priorities
        return self._replace(priorities=Priorities(tree.set(index, mass), jnp.maximum(largest, mass.max())))

    def views(self, rows: Array, lane: Array, later: int) -> Tree:
        """Each row's view, or if `later` is 1 its next one."""
        size = len(self.marks)
        views = _take(self.observation, (self.marks[rows, lane] // _SLOT + later) % size, lane)
        if self.reach.stack == 1:
            return views
        back = np.arange(self.reach.stack, dtype=np.int32)[::-1] - later
        # An episode's first frame stands in for those before it.
        earlier = rows[..., None] - jnp.clip(back, 0, self.age[rows, lane][..., None])
        slots = self.marks[earlier % size, lane[:, None]] // _SLOT + (back < 0)
        return views | {"observation": _take(self.observation["observation"], slots % size, lane[:, None])}

    def _add_row(self, row: Trajectory) -> "Replay":
        size, lanes = self.reward.shape
        lane = np.arange(lanes, dtype=np.int32)
        cursor, held, newest = self.cursors
        # A callback's transform can part a row from the one before it, so `first` alone is not enough.
        same = jax.tree.map(_rows_equal, _take(self.observation, newest, lane), row.observation)
        first = row.first | (held == 0) | ~jax.tree.reduce(jnp.logical_and, same)
        slot = (newest + first) % size
        next_slot = (slot + 1) % size

        def put(stores: Tree, index: Array, values: Tree) -> Tree:
            index = jnp.where(row.valid, index, size)  # Padding is written past the end, which drops it.
            return jax.tree.map(lambda store, value: store.at[index, lane].set(value, mode="drop"), stores, values)

        marks = put(self.marks, cursor, marks_of(slot, first, row.terminated, row.truncated))
        # Read from the new marks: XLA would copy the whole array to keep the old ones readable.
        oldest = (cursor - held + np.array([[0], [1]], np.int32)) % size
        # The rows that a draw reaches back to take at most two slots each.
        overwritten = (marks[oldest, lane] // _SLOT - 2 * self.reach.rows - newest - 1) % size <= first
        dropped = overwritten & row.valid & (np.array([[0], [1]]) < held)

        priorities = self.priorities
        if priorities is not None:
            tree, largest = priorities
            # The row at the cursor is always empty, so it stands in where a lane drops nothing.
            rows = jnp.concatenate([jnp.where(dropped, oldest, cursor), cursor[None]])
            mass = largest if row.error is None else jnp.where(row.error > 0, row.error, largest)
            masses = jnp.where((rows == cursor) & row.valid, mass, 0)
            tree = tree.set((rows * lanes + lane).ravel(), masses.ravel())
            priorities = Priorities(tree, largest)
        pair = jax.tree.map(lambda *both: jnp.stack(both), row.observation, row.next_observation)
        moved = jnp.stack([(cursor + 1) % size, held + 1 - dropped.sum(0), next_slot]).astype(jnp.int32)
        age = None if self.age is None else jnp.where(row.first, 0, self.age[(cursor - 1) % size, lane] + 1)
        return Replay(
            put(self.observation, jnp.stack([slot, next_slot]), pair),
            put(self.action, cursor, row.action),
            put(self.reward, cursor, row.reward),
            marks,
            jnp.where(row.valid, moved, self.cursors),
            priorities,
            put(self.age, cursor, age),
            put(self.carry, cursor, row.carry),
            self.reach,
            self.hindsight,
        )


def marks_of(slot: Any, first: Any, terminated: Any, truncated: Any) -> Any:
    return (slot * _SLOT + first * _FIRST + terminated * _TERMINATED + truncated * _TRUNCATED).astype(np.int32)


def newest_frames(view: Tree, reach: Reach, axis: int = 1) -> Tree:
    if reach.stack == 1:
        return view
    return view | {"observation": jax.tree.map(lambda stack: stack[(slice(None),) * axis + (-1,)], view["observation"])}


def _take(stores: Tree, index: Any, lane: Any) -> Tree:
    return jax.tree.map(lambda store: store[index, lane], stores)


def _rows_equal(a: Array, b: Array) -> Array:
    return (a == b).all(tuple(range(1, a.ndim)))


def _require_memory(capacity: int, row_bytes: int) -> None:
    # A checkpoint holds a second copy while it is read.
    available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    if capacity * row_bytes > available:
        raise PacelineError(
            f"A replay of capacity {capacity:,} needs {capacity * row_bytes / 1e9:.1f} GB, which is over half of "
            f"this machine's memory. Set capacity to {available // row_bytes:,} or less."
        )
