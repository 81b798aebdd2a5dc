"""Multi-agent PPO (Yu et al., 2022): PPO whose critic also sees the game's global state."""

from dataclasses import dataclass, replace

from paceline.algorithms.base import Needs
from paceline.algorithms.ppo import Proximal


@dataclass(frozen=True, kw_only=True)
class MAPPO(Proximal):
    """On-policy, for any game. Each agent acts on its own observation, and only training needs the state.

    The critic reads the state beside the agent's own features: the paper's agent-specific state (section 5.2).
    Unlike the paper, rewards are scaled and not values.
    """

    @property
    def needs(self) -> Needs:
        return replace(self.usual_needs, state=True)
