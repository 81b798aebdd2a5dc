"""Randomised ensembled double Q-learning (Chen et al., 2021, algorithm 1)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from paceline.algorithms.deterministic import delay_setting
from paceline.algorithms.soft import Backup, Soft, State
from paceline.algorithms.transitions import PerRow, Terms
from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError
from paceline.maths import noise
from paceline.networks.critics import Ensemble
from paceline.networks.packed import Packed
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class REDQ(Soft):
    """Off-policy, for continuous actions with bounds. It needs few steps, and makes many updates for each."""

    updates_per_step: float = Soft.default("updates_per_step", 20.0)
    critics: int = setting(10, "how many there are", at_least=1, at_most=1_000)
    subset: int = setting(2, "how many, drawn at each update, a target takes the lowest of", at_least=1)
    actor_every: int = delay_setting(20)

    def first_critics(self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator) -> Ensemble:
        if self.subset > self.critics:
            raise PacelineError(f"REDQ's subset is {self.subset}, but it has only {self.critics} critics.")
        return Ensemble(architecture, spaces, inputs, rng, self.critics)

    def critic_terms(self, state: State, critics: Packed, backup: Backup, key: PRNGKeyArray) -> tuple[Terms, None]:
        chosen = jnp.argsort(noise(jax.random.fold_in(key, 1), (self.critics,)))[: self.subset]
        later = state.targets(backup.later, backup.next_action, chosen).min(0)
        return backup.squares(critics(backup.now, backup.rows.action), later), None

    def value(self, state: State, latent: Any, action: Tree) -> PerRow:
        return state.critics(latent, action).mean(0)
