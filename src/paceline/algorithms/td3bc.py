"""TD3 with a behaviour-cloning term (Fujimoto and Gu, 2021)."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Losses, Update
from paceline.algorithms.deterministic import State, delay_setting, first_state, noise_setting, stepped
from paceline.algorithms.offline import OfflineSettings, stop, tau_setting
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.networks.values import side_by_side
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class TD3BC(OfflineSettings):
    """For continuous actions with bounds."""

    tau: float = tau_setting()
    alpha: float = setting(2.5, "weight of value against cloning; 0 is behaviour cloning", at_least=0)
    target_noise: float = noise_setting()
    actor_every: int = delay_setting(2)

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        self.require_bounded(spaces)
        return first_state(self, spaces, key, critics=2, figures=2, normalize=self.normalize_observations)

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows = self.transitions(trajectories["replayed"])

        def objective(action: Array, value: Array) -> Losses:
            cloning = rows.mean(((action - side_by_side(rows.action)) ** 2).mean(1))
            total = cloning - self.alpha * rows.mean(value) / stop(rows.mean(jnp.abs(value)) + 1e-8)  # Eqs. 3 and 5.
            return {"actor": total, "cloning": cloning}

        td3 = {"target_noise": self.target_noise, "actor_every": self.actor_every}
        return *stepped(self, state, rows, steps, key, objective, **td3)[:2], None  # type: ignore[arg-type]
