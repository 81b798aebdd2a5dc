"""CrossQ (Bhatt et al., 2024): SAC with no target networks, whose critics normalise both ends of a batch together."""

from dataclasses import dataclass, replace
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
from paceline.maths import Schedule
from paceline.networks.critics import RenormedCritics
from paceline.networks.packed import Packed
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class CrossQ(Soft):
    """Off-policy, for continuous actions with bounds. It needs few steps at one update each, with wide critics.

    Unlike the paper, the actor has no batch normalisation.
    """

    ADAM_DECAY = 0.5

    learning_rate: float | Schedule = Soft.default("learning_rate", 1e-3)
    hidden: tuple[int, ...] = setting((256, 256), "layer widths of the actor", at_least=1)
    critic_hidden: tuple[int, ...] = setting((1024, 1024), "layer widths of each critic", at_least=1)
    tau: float = setting(0.01, "share of each batch's statistics mixed into the running ones", above=0, at_most=1)
    actor_every: int = delay_setting(3)
    settling: int = setting(
        100_000, "updates with plain batch normalisation, before it is corrected", at_least=0, at_most=10**9
    )

    def first_critics(
        self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator
    ) -> RenormedCritics:
        return RenormedCritics(replace(architecture, hidden=self.critic_hidden), spaces, inputs, rng)

    def critic_terms(self, state: State, critics: Packed, backup: Backup, key: PRNGKeyArray) -> tuple[Terms, Any]:
        rows, settled = backup.rows, state.critic_optimizer.updates >= self.settling
        both = jax.tree.map(
            lambda *ends: jnp.concatenate(ends), (backup.now, rows.action), (backup.later, backup.next_action)
        )
        values, statistics = critics(*both, state.targets, jnp.tile(rows.valid, 2), settled)  # Figure 2.
        now, later = jnp.split(values, 2, axis=1)
        return backup.squares(now, later.min(0)), statistics

    def value(self, state: State, latent: Any, action: Tree) -> PerRow:
        return state.critics(latent, action, state.targets)[0].min(0)
