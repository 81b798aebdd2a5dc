"""To the sampler, a game is one environment with one actor. This is that actor, and the policies sit at it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline.collect.seating import Lineup, Seating
from paceline.collect.side import Side
from paceline.data.batch import Batch, Columns, columns_of
from paceline.data.recorder import Lanes
from paceline.data.roster import DUE, TERMINATED, TRUNCATED, Roster
from paceline.envs.copies import Copies

# By whether a game is terminated: an agent's last flags. Its own ending stands, and otherwise it has the game's.
_FINAL_FLAGS = {
    terminated: np.array([flags & ~DUE or ending for flags in range(8)], np.uint8)
    for terminated, ending in ((True, TERMINATED), (False, TRUNCATED))
}


class Result(NamedTuple):
    """Of one whole game."""

    lineup: Lineup
    length: int
    returns: np.ndarray  # By agent.
    took_part: np.ndarray


class Games(NamedTuple):
    """What the policies did in one sample."""

    first_step: int
    steps: int
    rows: dict[str, np.ndarray]  # Those that closed, of the policies that have any.
    places: dict[str, Columns]  # Where each row belongs in a batch, if the table is watched.
    results: list[Result]
    lineups: dict[int, Lineup]  # Of the games that began.
    joining: dict[str, np.ndarray]  # Of a team that learns as one: the open rows of agents yet to make a move.

    def batch(self) -> Batch:
        places = {name: {key: values.copy() for key, values in own.items()} for name, own in self.places.items()}
        return Batch({name: columns_of(rows) | places[name] for name, rows in self.rows.items()}, self.steps)


class Table:
    """`seating` says who plays each new game."""

    def __init__(self, copies: Copies, seating: Seating, *, watched: bool) -> None:
        self.copies, self.spaces, self.seating, self.watched = copies, copies.spaces, seating, watched
        self.roster: Roster = copies.spaces.roster
        self.sides: dict[str, Side] = {}
        self.lineups: list[Lineup] = [seating.lineup(copy, 0) for copy in range(copies.count)]
        self._names = np.array(self.roster.agents)
        self._action_bytes = np.zeros((copies.count, self.roster.action_dtype.itemsize), np.uint8)
        self._actions = self._action_bytes.view(self.roster.action_dtype)[:, 0]
        self._returns = np.zeros((copies.count, len(self.roster.agents)))
        self._flags_seen = np.zeros(self._returns.shape, np.uint8)
        self._starting: set[int]
        self.seed([0] * copies.count)

    def add(self, side: Side) -> None:
        self.sides[side.name] = side
        side.seed(self._streams)

    def seed(self, streams: list[int]) -> None:
        self._streams, self._begun, self._clock = streams, [0] * self.copies.count, 0
        for side in self.sides.values():
            side.seed(streams)
        self._forget()

    def skip_to(self, step: int) -> None:
        self._clock = step
        self._forget()

    def reset_episode(self, lane: int) -> None:
        lineup = self.lineups[lane] = self.seating.lineup(self.copies.offset + lane, self._begun[lane])
        self._begun[lane] += 1
        self._returns[lane] = 0
        self._starting.add(lane)
        for side in self.sides.values():
            side.sit(lane, lineup.policies)

    def act(self, rows: Mapping[str, np.ndarray], lanes: Lanes) -> tuple[np.ndarray, int, float]:
        if self._starting:
            starting, self._starting = sorted(self._starting), set()
            self._lineups |= {rows["episode"].item(copy): self.lineups[copy] for copy in starting}
            some: Any = slice(starting[0], starting[0] + 1) if len(starting) == 1 else np.array(starting)
            records = self.roster.records(rows["observation"][some])
            self._flags_seen[some] = records["flags"]
            for side in self.sides.values():
                side.observed(some, records, records["flags"], rows, None)
        for side in self.sides.values():
            side.act(lanes, self._actions)
        return self._action_bytes[lanes].copy(), 0, np.nan

    def observed(self, rows: Mapping[str, np.ndarray], lanes: Lanes, ended: list[int]) -> None:
        """`lanes` have each taken a step, and `rows` has what it led to."""
        records = self.roster.records(rows["observation"][lanes])
        steps, flags = np.arange(self._clock, self._clock + len(records)), records["flags"]
        self._clock += len(records)
        self._returns[lanes] += records["reward"]
        self._flags_seen[lanes] |= flags
        if self.watched:
            self._first_steps[lanes] = np.minimum(self._first_steps[lanes], steps)
        flags = flags.copy() if ended else flags
        for copy in ended:
            at = copy if isinstance(lanes, slice) else list(lanes).index(copy)
            flags[at] = _FINAL_FLAGS[rows["terminated"].item(copy)][flags[at]]
            returns = self._returns[copy].copy()
            took_part = np.logical_or(self._flags_seen[copy], returns)
            self._results.append(Result(self.lineups[copy], rows["t"].item(copy), returns, took_part))
        for side in self.sides.values():
            side.observed(lanes, records, flags, rows, steps)

    def take(self, lost: Collection[int] = ()) -> Games:
        """All since the last call. `lost` numbers the games that a fault cut short."""
        rows, places = {}, {}
        for name, side in self.sides.items():
            if len(own := side.recorder.take().rows):
                for stay in np.unique(own["episode"][np.isin(own["game"], list(lost))]) if lost else ():
                    last = np.flatnonzero(own["episode"] == stay)[-1]
                    own["truncated"][last] = not own["terminated"][last]
                rows[name] = own
                if self.watched:
                    rows[name], places[name] = self._placed(own, side.agents)
        joining = {name: side.joining() for name, side in self.sides.items() if side.needs and side.needs.joint}
        games = Games(self._taken, self._clock - self._taken, rows, places, self._results, self._lineups, joining)
        self._forget()
        return games

    def copies_of(self, name: str) -> list[int]:
        """Those in whose latest game the policy played."""
        return [copy for copy, lineup in enumerate(self.lineups) if name in lineup.policies]

    def state(self) -> dict[str, Any]:
        return {
            "sides": {name: side.state() for name, side in self.sides.items()},
            "lineups": list(map(tuple, self.lineups)),
            "counts": (self._begun.copy(), self._clock),
            "so_far": (self._returns.copy(), self._flags_seen.copy()),
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name, side in self.sides.items():
            side.restore(state["sides"][name])
        self.lineups = [Lineup(*lineup) for lineup in state["lineups"]]
        self._begun, self._clock = state["counts"]
        self._returns[:], self._flags_seen[:] = state["so_far"]
        self._forget()

    def _placed(self, rows: np.ndarray, agents: Sequence[int] | np.ndarray) -> tuple[np.ndarray, Columns]:
        """In the order of their moves. One from an earlier sample stands at its copy's first step in this one."""
        slots, copies = np.divmod(rows["lane"], self.copies.count)
        steps = np.maximum(rows["step"], self._first_steps[copies]) - self._taken
        order = np.argsort(steps, kind="stable")
        places = {"episode": rows["game"], "env": copies, "agent": self._names[agents][slots], "step": steps}
        return rows[order], {name: values[order] for name, values in places.items()}

    def _forget(self) -> None:
        self._taken, self._first_steps = self._clock, np.full(self.copies.count, np.iinfo(np.int64).max)
        self._results, self._lineups, self._starting = list[Result](), dict[int, Lineup](), set[int]()
