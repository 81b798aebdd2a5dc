"""Categorical Q-learning (Bellemare et al., 2017): the chances of a fixed set of returns."""

from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from paceline.algorithms.q_learning import Lesson, Loss, QLearning, dueling_setting
from paceline.algorithms.transitions import Terms
from paceline.errors import PacelineError, name_of
from paceline.maths.quantiles import project
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class Categorical(QLearning):
    atoms: int = setting(51, "returns that each get a chance", at_least=2, at_most=1_000)
    v_min: float = setting(-100.0, "the lowest of them")
    v_max: float = setting(100.0, "the highest of them")
    dueling: bool = dueling_setting(False)

    @property
    def head(self) -> dict[str, Any]:
        if self.v_min >= self.v_max:
            raise PacelineError(f"{name_of(self)}'s v_min must be below its v_max, got {self.v_min} and {self.v_max}.")
        return {"head": "atoms", "atoms": self.atoms, "support": (self.v_min, self.v_max), "dueling": self.dueling}

    def td(self, lesson: Lesson, key: PRNGKeyArray) -> Loss:
        (rows, now, later, best), support = lesson, lesson.now.network.last.support
        chances, returns = jax.nn.softmax(later.outcomes(best)), lesson.backed_up(support[None])
        wanted, log_chances = project(returns, chances, support), jax.nn.log_softmax(now.outcomes(rows.action))
        cross_entropy = -(wanted * log_chances).sum(1)  # Algorithm 1.
        terms = Terms(cross_entropy, jax.numpy.exp(log_chances) @ support, wanted @ support, rows.action)
        outside = (chances * ((returns < self.v_min) | (returns > self.v_max))).sum(1)
        divergence = cross_entropy + jax.scipy.special.xlogy(wanted, wanted).sum(1)  # Rainbow's priority.
        return self.weighed(rows, terms, divergence, outside=outside)


@dataclass(frozen=True, kw_only=True)
class C51(Categorical):
    """Off-policy, for whole-number actions, where discounted returns lie between `v_min` and `v_max`."""
