"""Twin delayed DDPG (Fujimoto et al., 2018, algorithm 1)."""

from collections.abc import Mapping
from dataclasses import dataclass

from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Update
from paceline.algorithms.deterministic import State, delay_setting, first_state, noise_setting, stepped
from paceline.algorithms.off_policy import ActorCriticSettings
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.policy.exploration import Exploration, GaussianNoise


@dataclass(frozen=True, kw_only=True)
class TD3(ActorCriticSettings):
    """Off-policy, for continuous actions with bounds. Targets take the lower of two critics, at a blurred action."""

    exploration: Exploration | None = ActorCriticSettings.default("exploration", GaussianNoise(0.1))
    target_noise: float = noise_setting()
    actor_every: int = delay_setting(2)

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        self.require_bounded(spaces)
        return first_state(self, spaces, key, critics=2, epsilon=0)

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows = self.transitions(trajectories["replayed"])
        return stepped(self, state, rows, steps, key, target_noise=self.target_noise, actor_every=self.actor_every)
