"""Asynchronous PPO: PPO's clipped objective on V-trace estimates, as in IMPACT (Luo et al., 2020)."""

from dataclasses import dataclass, replace

from paceline.algorithms.base import Needs
from paceline.algorithms.on_policy import lag_setting
from paceline.algorithms.ppo import Proximal


@dataclass(frozen=True, kw_only=True)
class APPO(Proximal):
    """For any action space, on a cluster. Its samplers run ahead, and it uses each step several times.

    Ratios are clipped around the learner's policy at the round's start, which is the paper's target network. V-trace
    carries the ratio of that policy to the one that acted. Unlike the paper, rounds are not kept in a buffer.
    """

    rollout: int = Proximal.default("rollout", 64)
    epochs: int = Proximal.default("epochs", 2)
    minibatch: int = Proximal.default("minibatch", 128)
    max_lag: int = lag_setting(8)

    @property
    def needs(self) -> Needs:
        return replace(self.usual_needs, max_lag=self.max_lag)
