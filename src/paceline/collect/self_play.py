"""Self-play: against the latest policy, and against a pool of past ones."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import jax
import numpy as np

from paceline.collect.scoring import outcome
from paceline.collect.seating import Lineup, Swapping
from paceline.collect.table import Result, Table
from paceline.data.batch import DEFAULT_POLICY
from paceline.data.seeds import stream
from paceline.policy.acting import PolicyActor
from paceline.policy.policy import Policy
from paceline.settings import Settings, fields_of, setting

# Each opponent costs a call at every step, so a round draws only a few from the pool.
OPPONENTS_A_ROUND = 4
_GAMES_REMEMBERED, _LEAST_WEIGHT = 50, 0.01


@dataclass(frozen=True)
class SelfPlay(Settings):
    """The learner plays every seat of a game against the latest policy, and one seat in turn against a past one."""

    opponents: Literal["latest", "uniform", "hard"] = setting("hard", "how opponents are drawn")
    latest: float = setting(0.5, "with a pool, the share of games against the latest policy", at_least=0, at_most=1)
    noise: float = setting(0.3, "chance that a past policy makes a random move", at_least=0, at_most=1)
    entropy: float = setting(0.2, "entropy_weight, for an algorithm that leaves its own at 0", at_least=0)
    every: int = setting(10_000, "steps between additions to the pool", at_least=1)
    pool: int = setting(20, "past policies that are kept", at_least=2, at_most=1_000)

    DESCRIPTION = "true, latest, uniform, hard or SelfPlay(...)"

    def applied_to(self, algorithm: Any) -> Any:
        """With no entropy bonus, self-play settles on a few lines of play and loses to any other."""
        unset = "entropy_weight" in fields_of(algorithm) and algorithm.entropy_weight == 0
        return replace(algorithm, entropy_weight=self.entropy) if unset else algorithm

    @classmethod
    def parse(cls, value: Any) -> Self:
        if isinstance(value, Mapping):
            return cls(**value)
        return cls() if value is True else cls(value)


@dataclass
class Snapshot:
    leaves: list[Any]
    points: float = 0.5  # The learner's recent mean against it: 1 for a win and 0.5 for a draw.


class League:
    """A `Seating`. Snapshots go by their step."""

    def __init__(self, settings: SelfPlay, seats: tuple[str, ...], seed: int) -> None:
        self.settings, self.seats, self._seed = settings, seats, seed
        self._swapping = Swapping(seats, DEFAULT_POLICY, "pool")
        self.agents = self._swapping.agents
        self.snapshots: dict[int, Snapshot] = {}  # With any that have left the pool and are finishing a game.
        self._pool, self._drawn = list[int](), list[int]()

    def lineup(self, copy: int, number: int) -> Lineup:
        lineup = self._swapping.lineup(copy, number)
        chance, draw = divmod(stream(self._seed, "league", copy, number), 2**32)
        if not self._drawn or chance < self.settings.latest * 2**32:
            return lineup._replace(policies=(DEFAULT_POLICY,) * len(self.seats), opponent="latest")
        return lineup._replace(snapshot=self._drawn[draw % len(self._drawn)])

    def prepare(self, policy: Policy, steps: int, results: list[Result], table: Table) -> None:
        """For the round after `steps`, given the games of the one before."""
        for result in results:
            if past := self.snapshots.get(result.lineup.snapshot):  # type: ignore[arg-type]
                past.points += (outcome(result)[1] - past.points) / _GAMES_REMEMBERED
        if self.settings.opponents == "latest":
            self._drawn = []
            return
        if not self._pool or steps // self.settings.every > self._pool[-1] // self.settings.every:
            self._pool.append(steps)
            self.snapshots[steps] = Snapshot(jax.tree.leaves(self.as_opponent(policy)))
        while len(self._pool) > self.settings.pool:
            # The one that leaves the smallest gap goes, so that the pool spans the whole run.
            self._pool.pop(1 + int(np.subtract(self._pool[2:], self._pool[:-2]).argmin()))
        needed = {*self._pool, *(lineup.snapshot for lineup in table.lineups)}
        self.snapshots = {step: past for step, past in self.snapshots.items() if step in needed}
        rng = np.random.default_rng(stream(self._seed, "opponents", steps))
        self._drawn = rng.choice(self._pool, OPPONENTS_A_ROUND, p=self.chances()).tolist()

    def as_opponent(self, policy: Policy) -> Policy:
        """Its random moves lead the learner to positions that good play never reaches, and that other players do."""
        return replace(policy, epsilon=jax.device_put(np.float32(self.settings.noise)))

    def chances(self) -> np.ndarray:
        """Of each in the pool. "hard" is prioritised fictitious self-play (Vinyals et al., 2019)."""
        lost = np.array([1 - self.snapshots[step].points for step in self._pool])
        weights = lost**2 + _LEAST_WEIGHT if self.settings.opponents == "hard" else np.ones(len(lost))
        return weights / weights.sum()

    def state(self) -> dict[str, Any]:
        snapshots = {step: (past.leaves, past.points) for step, past in self.snapshots.items()}
        return {"snapshots": snapshots, "pool": self._pool, "drawn": self._drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self.snapshots = {step: Snapshot(jax.device_put(own[0]), own[1]) for step, own in state["snapshots"].items()}
        self._pool, self._drawn = state["pool"], state["drawn"]


class PoolActor:
    """Plays each lane with the snapshot that its game began with."""

    def __init__(self, table: Table, actor: PolicyActor) -> None:
        self._table, self._actor = table, actor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._actor, name)

    def act(self, rows: Mapping[str, np.ndarray], lanes: np.ndarray) -> tuple[np.ndarray, ...]:
        lineups = self._table.lineups
        league: Any = self._table.seating
        steps = np.array([lineups[copy].snapshot for copy in (lanes % len(lineups)).tolist()])
        order, parts = np.argsort(steps, kind="stable"), []
        for step in sorted(set(steps.tolist())):
            self._actor.set_weights(league.snapshots[step].leaves)
            action, unit_action, log_prob = self._actor.act(rows, lanes[steps == step])
            parts.append((action, unit_action, np.broadcast_to(log_prob, len(action))))
        places = np.argsort(order)
        return tuple(np.concatenate(column)[places] for column in zip(*parts, strict=True))
