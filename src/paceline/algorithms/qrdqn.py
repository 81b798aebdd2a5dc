"""Quantile regression Q-learning (Dabney et al., 2018): the returns at a fixed set of fractions."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import PRNGKeyArray

from paceline.algorithms.q_learning import Lesson, Loss, QLearning, dueling_setting
from paceline.algorithms.transitions import Terms
from paceline.maths.quantiles import midpoints, quantile_loss
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class QRDQN(QLearning):
    """Off-policy, for whole-number actions. Unlike C51, it needs no bounds on the return."""

    atoms: int = setting(64, "quantiles of each action's return", at_least=1, at_most=1_000)
    dueling: bool = dueling_setting(False)

    @property
    def head(self) -> dict[str, Any]:
        return {"head": "atoms", "atoms": self.atoms, "dueling": self.dueling}

    def td(self, lesson: Lesson, key: PRNGKeyArray) -> Loss:
        rows, now, later, best = lesson
        quantiles, targets = now.outcomes(rows.action), lesson.backed_up(later.outcomes(best))
        loss = quantile_loss(quantiles, midpoints(self.atoms), targets)  # Algorithm 1.
        return self.weighed(rows, Terms(loss, quantiles.mean(1), targets.mean(1), rows.action))
