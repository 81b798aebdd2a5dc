"""Deep Q-learning (Mnih et al., 2015), with double Q-learning, dueling heads, n-step returns and priorities."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import PRNGKeyArray

from paceline.algorithms.q_learning import Lesson, Loss, QLearning, dueling_setting


@dataclass(frozen=True, kw_only=True)
class MeanValues(QLearning):
    """Q-learning of one number for each action."""

    dueling: bool = dueling_setting(True)

    @property
    def head(self) -> dict[str, Any]:
        return {"head": "dueling" if self.dueling else "values"}

    def td(self, lesson: Lesson, key: PRNGKeyArray) -> Loss:
        rows, now, later, best = lesson
        return self.td_loss(rows, now.values.value_of(rows.action), lesson.backed_up(later.values.value_of(best)))


@dataclass(frozen=True, kw_only=True)
class DQN(MeanValues):
    """Off-policy, for whole-number actions. It reuses each step many times."""
