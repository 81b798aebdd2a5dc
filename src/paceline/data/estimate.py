"""What an off-policy estimator reports."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Interval:
    """At 95%. A figure that cannot be computed, or is too large for a float, is None."""

    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Estimate(Interval):
    """`difference` is from the logging policy's value, paired by episode. `reason` says why it is not `reliable`."""

    ess: float
    reliable: bool
    reason: str | None
    difference: Interval | None
    scored: str  # Which policy: "greedy", "sampling", "given" or "logging".

    def scalars(self) -> dict[str, float]:
        """The value of an unreliable one is left out, so that no chart can mislead."""
        figures: dict[str, Any] = {"reliable": float(self.reliable), "ess": self.ess}
        if self.reliable:
            figures |= {"value": self.value, "low": self.low, "high": self.high}
            figures |= {f"difference/{name}": x for name, x in vars(self.difference).items()} if self.difference else {}
        return figures

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "difference": stored["difference"] and Interval(**stored["difference"])})
