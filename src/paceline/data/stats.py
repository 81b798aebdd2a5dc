"""Statistics of collected episodes, computed once from raw rewards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn, Self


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
class Stats:
    """`steps` counts every step taken; the rest describes the episodes that ended, and is None if none did."""

    episodes: int = 0
    steps: int = 0
    returns: tuple[float, ...] = ()
    lengths: tuple[int, ...] = ()
    return_mean: float | None = None
    return_std: float | None = None
    length_mean: float | None = None
    length_std: float | None = None
    metrics: Mapping[str, Metric] = field(default_factory=FrozenDict)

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
        return scalars

    def to_json(self) -> dict[str, Any]:
        metrics = {name: asdict(metric) for name, metric in self.metrics.items()}
        return vars(self) | {"returns": list(self.returns), "lengths": list(self.lengths), "metrics": metrics}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        metrics = FrozenDict({name: Metric(**metric) for name, metric in stored["metrics"].items()})
        frozen = {"returns": tuple(stored["returns"]), "lengths": tuple(stored["lengths"]), "metrics": metrics}
        return cls(**{**stored, **frozen})


def mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def _spread(values: Sequence[float]) -> tuple[float, float]:
    """The mean and the population standard deviation."""
    centre = mean(values)
    return centre, math.sqrt(mean([(value - centre) ** 2 for value in values]))
