"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, "Algorithms and Applications")."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from paceline.algorithms.soft import Backup, Soft, State
from paceline.algorithms.transitions import PerRow, Terms
from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.networks.packed import Packed
from paceline.networks.values import Critics


@dataclass(frozen=True, kw_only=True)
class SAC(Soft):
    """Off-policy, for continuous actions with bounds. The first one to try when steps are costly."""

    def first_critics(self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator) -> Critics:
        return Critics(architecture, spaces, inputs, rng, count=2)

    def critic_terms(self, state: State, critics: Packed, backup: Backup, key: PRNGKeyArray) -> tuple[Terms, None]:
        later = state.targets(backup.later, backup.next_action).min(0)
        return backup.squares(critics(backup.now, backup.rows.action), later), None

    def value(self, state: State, latent: Any, action: Tree) -> PerRow:
        return state.critics(latent, action).min(0)
