"""Statistics of collected episodes, computed once from raw rewards."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn, Self

_GROUPS = ("agent_returns", "policy_returns")


class FrozenDict(dict):
    """A dict that cannot be changed, and that still copies and turns into JSON like any other."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("Finished statistics cannot be changed.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict]]:
        return FrozenDict, (dict(self),)


@dataclass(frozen=True)
class Metric:
    """One name of `Episode.log`, over the episodes that logged it."""

    mean: float
    min: float
    max: float


@dataclass(frozen=True)
class Match:
    """Games against one opponent. A game is won by the seat with the highest return."""

    wins: int
    draws: int
    losses: int
    seats: Mapping[str, "Match"] = field(default_factory=FrozenDict)

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def win_rate(self) -> float:
        return self.wins / self.games

    @property
    def loss_rate(self) -> float:
        return self.losses / self.games

    def scalars(self) -> dict[str, float]:
        seats = {f"{seat}/{name}": x for seat, own in self.seats.items() for name, x in own.scalars().items()}
        return {"games": self.games, "win_rate": self.win_rate, "loss_rate": self.loss_rate} | seats

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"seats": {seat: own.to_json() for seat, own in self.seats.items()}}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "seats": _each(cls.from_json, stored["seats"])})


@dataclass(frozen=True)
class Stats:
    """`steps` counts every step taken; the rest describes the episodes that ended, and is None if none did.

    In a game, `returns` has each episode's `reward_metric`. `agent_returns` and `policy_returns` have an entry for each
    episode in which the agent, or any of the policy's, took part. A policy's is the sum of its agents'.
    """

    episodes: int = 0
    steps: int = 0
    returns: tuple[float, ...] = ()
    lengths: tuple[int, ...] = ()
    return_mean: float | None = None
    return_std: float | None = None
    length_mean: float | None = None
    length_std: float | None = None
    metrics: Mapping[str, Metric] = field(default_factory=FrozenDict)
    agent_returns: Mapping[Any, tuple[float, ...]] = field(default_factory=FrozenDict)
    policy_returns: Mapping[str, tuple[float, ...]] = field(default_factory=FrozenDict)
    matches: Mapping[str, Match] = field(default_factory=FrozenDict)  # By opponent, where seats are swapped.
    elo: float | None = None

    @classmethod
    def of(
        cls, steps: int, returns: Sequence[float], lengths: Sequence[int], logged: Sequence[Mapping[str, float]] = ()
    ) -> Self:
        """Summarises episodes. `logged` has each episode's value for each name that it logged."""
        if not returns:
            return cls(0, steps)
        by_name: dict[str, list[float]] = {}
        for episode in logged:
            for name, value in episode.items():
                by_name.setdefault(name, []).append(value)
        metrics = FrozenDict({name: Metric(mean(each), min(each), max(each)) for name, each in by_name.items()})
        return cls(len(returns), steps, tuple(returns), tuple(lengths), *_spread(returns), *_spread(lengths), metrics)

    def scalars(self) -> dict[str, float]:
        """The figures that exist, by name: what a logger plots."""
        scalars: dict[str, float] = {"episodes": self.episodes, "steps": self.steps}
        if self.episodes:
            scalars |= {
                name: getattr(self, name) for name in ("return_mean", "return_std", "length_mean", "length_std")
            }
        for name, metric in self.metrics.items():
            scalars |= {f"metrics/{name}/{figure}": value for figure, value in vars(metric).items()}
        for group in _GROUPS:
            scalars |= {f"{group}/{name}": mean(returns) for name, returns in getattr(self, group).items()}
        for opponent, match in self.matches.items():
            scalars |= {f"matches/{opponent}/{name}": value for name, value in match.scalars().items()}
        return scalars if self.elo is None else scalars | {"elo": self.elo}

    def to_json(self) -> dict[str, Any]:
        plain = {group: dict(_each(list, getattr(self, group))) for group in _GROUPS}
        plain |= {"metrics": dict(_each(asdict, self.metrics)), "matches": dict(_each(Match.to_json, self.matches))}
        return vars(self) | {"returns": list(self.returns), "lengths": list(self.lengths)} | plain

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        metrics = FrozenDict({name: Metric(**metric) for name, metric in stored["metrics"].items()})
        frozen = {"returns": tuple(stored["returns"]), "lengths": tuple(stored["lengths"]), "metrics": metrics}
        frozen |= {group: _each(tuple, stored.get(group, {})) for group in _GROUPS}
        return cls(**{**stored, **frozen, "matches": _each(Match.from_json, stored.get("matches", {}))})


def _each(function: Callable[[Any], Any], values: Mapping[Any, Any]) -> FrozenDict:
    return FrozenDict({key: function(value) for key, value in values.items()})


def mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def _spread(values: Sequence[float]) -> tuple[float, float]:
    """The mean and the population standard deviation."""
    centre = mean(values)
    return centre, math.sqrt(mean([(value - centre) ** 2 for value in values]))
