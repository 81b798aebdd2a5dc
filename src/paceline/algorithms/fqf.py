"""The fully parameterised quantile function (Yang et al., 2019): IQN at fractions that it learns to propose."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.scipy.special import entr
from jaxtyping import PRNGKeyArray

from paceline.algorithms.q_learning import Lesson, Loss, QLearning, dueling_setting
from paceline.algorithms.transitions import Terms
from paceline.maths.quantiles import quantile_loss
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class FQF(QLearning):
    """Off-policy, for whole-number actions."""

    atoms: int = setting(32, "stretches that the fractions cut [0, 1] into", at_least=2, at_most=1_000)
    fraction_entropy: float = setting(0.001, "weight of a bonus for even stretches", at_least=0)
    dueling: bool = dueling_setting(False)

    @property
    def head(self) -> dict[str, Any]:
        return {"head": "fractions", "atoms": self.atoms, "dueling": self.dueling}

    def td(self, lesson: Lesson, key: PRNGKeyArray) -> Loss:
        (rows, now, later, best), stop = lesson, jax.lax.stop_gradient
        widths = now.ask("widths")
        edges, middles = widths.cumsum(1)[:, :-1], stop(widths.cumsum(1) - widths / 2)
        quantiles, targets = now.outcomes(rows.action, middles), lesson.backed_up(later.outcomes(best, middles))
        # The Wasserstein distance is not computed, but its slope at each edge is known (proposition 1).
        slopes = stop(2 * now.outcomes(rows.action, stop(edges)) - quantiles[:, 1:] - quantiles[:, :-1])
        entropy = entr(widths + 1e-9).sum(1)
        proposal = (slopes * edges).sum(1) - self.fraction_entropy * entropy
        loss = quantile_loss(quantiles, middles, targets) + proposal - stop(proposal)  # Eq. 7.
        value, target = ((stop(widths) * each).sum(1) for each in (quantiles, targets))
        return self.weighed(rows, Terms(loss, value, target, rows.action), fraction_entropy=entropy)
