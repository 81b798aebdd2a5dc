"""What one round of training reports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from paceline.data.estimate import Estimate
from paceline.data.stats import FrozenDict, Stats


@dataclass(frozen=True)
class Report:
    """`steps`, `updates` (gradient steps) and `seconds` are the run's totals. The rest is this round's alone."""

    steps: int
    updates: int
    seconds: float
    collected: Stats
    losses: Mapping[str, float]
    evaluation: Stats | None = None
    estimates: Mapping[str, Estimate] | None = None
    evaluation_steps: int | None = None  # The step whose policy was evaluated, if that was beside training.
    cluster: Mapping[str, float] | None = None  # This round's samplers and lag, and what the run has lost in all.

    def scalars(self) -> dict[str, float]:
        """Every figure that exists, under a flat name such as `evaluation/return_mean`."""
        groups = {
            "collected": self.collected.scalars() if self.collected.steps else {},
            "losses": self.losses,
            "evaluation": (self.evaluation.scalars() if self.evaluation else {})
            | ({} if self.evaluation_steps is None else {"at_step": self.evaluation_steps}),
            "cluster": self.cluster or {},
        } | {f"estimates/{name}": each.scalars() for name, each in (self.estimates or {}).items()}
        flat = {f"{group}/{name}": value for group, figures in groups.items() for name, value in figures.items()}
        return {"steps": self.steps, "updates": self.updates, "seconds": self.seconds} | flat

    def to_json(self) -> dict[str, Any]:
        evaluation = self.evaluation and self.evaluation.to_json()
        return vars(self) | {
            "collected": self.collected.to_json(),
            "losses": dict(self.losses),
            "evaluation": evaluation,
            "cluster": self.cluster and dict(self.cluster),
            "estimates": {name: each.to_json() for name, each in (self.estimates or {}).items()} or None,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        evaluation = stored["evaluation"] and Stats.from_json(stored["evaluation"])
        steps, updates, seconds = (stored[name] for name in ("steps", "updates", "seconds"))
        estimates = FrozenDict({name: Estimate.from_json(x) for name, x in (stored.get("estimates") or {}).items()})
        collected, losses = Stats.from_json(stored["collected"]), FrozenDict(stored["losses"])
        beside, cluster = stored.get("evaluation_steps"), FrozenDict(stored.get("cluster") or {}) or None
        return cls(steps, updates, seconds, collected, losses, evaluation, estimates or None, beside, cluster)
