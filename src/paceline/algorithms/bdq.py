"""The branching dueling Q-network (Tavakoli et al., 2018): each entry of an action is chosen by a branch of its own."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.q_learning import Lesson, Loss, QLearning, View
from paceline.algorithms.transitions import Terms
from paceline.data.layout import Tree
from paceline.maths.distributions import Branch
from paceline.networks.values import side_by_side
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class BDQ(QLearning):
    """Off-policy, for actions of many entries: whole numbers, or bounded ones that it puts in bins."""

    bins: int = setting(11, "even values that each continuous entry can take", at_least=2, at_most=10_000)

    @property
    def head(self) -> dict[str, Any]:
        return {"head": "branching", "bins": self.bins}

    def td(self, lesson: Lesson, key: PRNGKeyArray) -> Loss:
        rows, now, later, best = lesson
        target = rows.real(lesson.backed_up(_by_branch(later, best).mean(0)))  # Eq. 6.
        values = rows.real(_by_branch(now, rows.action))
        terms = Terms(((values - target) ** 2).mean(0), values.mean(0), target, rows.action)  # Eq. 7.
        return self.weighed(rows, terms, jnp.abs(values - target).sum(0))  # Eq. 8.


def _by_branch(view: View, action: Tree) -> Array:
    """`[branch, row]`: the value of each entry of these actions."""
    branches = jax.tree.leaves(view.values, is_leaf=lambda node: isinstance(node, Branch))
    return side_by_side([own.values_of(entry) for own, entry in zip(branches, jax.tree.leaves(action), strict=True)]).T
