"""Rainbow (Hessel et al., 2018): C51 with double and dueling heads, n steps, priorities and noisy networks."""

from dataclasses import dataclass

from paceline.algorithms.c51 import Categorical
from paceline.maths import Schedule
from paceline.policy.exploration import Exploration, NoisyNetworks


@dataclass(frozen=True, kw_only=True)
class Rainbow(Categorical):
    """Off-policy, for whole-number actions. Each of its six parts is a setting."""

    dueling: bool = Categorical.default("dueling", True)
    prioritized: bool = Categorical.default("prioritized", True)
    priority_alpha: float = Categorical.default("priority_alpha", 0.5)
    priority_beta: float | Schedule = Categorical.default("priority_beta", 0.5)
    exploration: Exploration | None = Categorical.default("exploration", NoisyNetworks())
