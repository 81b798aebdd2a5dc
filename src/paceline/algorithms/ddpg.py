"""The deep deterministic policy gradient (Lillicrap et al., 2016, algorithm 1)."""

from collections.abc import Mapping
from dataclasses import dataclass

from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Update
from paceline.algorithms.deterministic import State, first_state, stepped
from paceline.algorithms.off_policy import ActorCriticSettings
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.policy.exploration import Exploration, GaussianNoise


@dataclass(frozen=True, kw_only=True)
class DDPG(ActorCriticSettings):
    """Off-policy, for continuous actions with bounds. TD3 and SAC are steadier."""

    exploration: Exploration | None = ActorCriticSettings.default("exploration", GaussianNoise(0.1))

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        self.require_bounded(spaces)
        return first_state(self, spaces, key, critics=1, epsilon=0)

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        return stepped(self, state, self.transitions(trajectories["replayed"]), steps, key)
