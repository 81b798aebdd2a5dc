"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from paceline.algorithms.soft import Backup, Soft, State
from paceline.algorithms.transitions import PerRow, Terms
from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError
from paceline.maths.quantiles import lowest, midpoints, quantile_loss
from paceline.networks.critics import QuantileCritics
from paceline.networks.packed import Packed
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class TQC(Soft):
    """Off-policy, for continuous actions with bounds. It curbs overestimation by dropping the highest quantiles."""

    critics: int = setting(2, "how many there are", at_least=1, at_most=20)
    atoms: int = setting(25, "quantiles of each", at_least=1, at_most=200)
    dropped: int = setting(
        2, "of all their quantiles, the highest this many for each critic are left out of targets", at_least=0
    )

    def first_critics(
        self, architecture: Any, spaces: Spaces, inputs: int, rng: np.random.Generator
    ) -> QuantileCritics:
        if self.dropped >= self.atoms:
            raise PacelineError(f"TQC cannot drop {self.dropped} of {self.atoms} atoms. Lower dropped.")
        return QuantileCritics(architecture, spaces, inputs, rng, self.critics, self.atoms)

    def critic_terms(self, state: State, critics: Packed, backup: Backup, key: PRNGKeyArray) -> tuple[Terms, None]:
        pooled = jnp.concatenate(state.targets(backup.later, backup.next_action), axis=1).T
        targets = backup.target(lowest(pooled, self.critics * (self.atoms - self.dropped))).T  # Eq. 11.
        quantiles = jnp.concatenate(critics(backup.now, backup.rows.action), axis=1)
        loss = quantile_loss(quantiles, np.tile(midpoints(self.atoms), self.critics), targets)  # Eq. 13.
        values = quantiles.reshape(len(quantiles), self.critics, -1).mean(2).T
        return Terms(loss / self.atoms, values, targets.mean(1), backup.rows.action), None

    def value(self, state: State, latent: Any, action: Tree) -> PerRow:
        return jnp.concatenate(state.critics(latent, action), axis=1).mean(1)  # Eq. 15: none is dropped here.
