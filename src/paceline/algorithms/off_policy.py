"""The replay settings that off-policy algorithms share."""

from dataclasses import dataclass
from typing import Any

import jax

from paceline.algorithms.base import Needs, Replayed
from paceline.algorithms.shared import SharedSettings
from paceline.algorithms.transitions import Transitions, transitions
from paceline.data.trajectory import Trajectory
from paceline.maths import Schedule
from paceline.networks.torso import flatten
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(SharedSettings):
    """An algorithm declares again those fields whose default differs for it."""

    rollout: int = setting(32, "steps of each copy in a round", at_least=1)
    batch: int = setting(256, "rows in a gradient step, or with memory sequences", at_least=1, at_most=1_000_000)
    updates_per_step: float = setting(1.0, "gradient steps for each environment step", above=0, at_most=1_000)
    warmup: int = setting(1_000, "steps of random actions before the first update", at_least=0)
    capacity: int = setting(1_000_000, "observations that replay holds", at_least=2, at_most=100_000_000)
    n_step: int = setting(1, "rewards summed before bootstrapping", at_least=1, at_most=1_000)
    prioritized: bool = setting(False, "replay rows more often the larger their error")
    priority_alpha: float = setting(0.6, "how much priorities count: 0 is uniform", at_least=0, at_most=1)
    priority_beta: float | Schedule = setting(0.4, "how much of their bias is corrected", at_least=0, at_most=1)
    burn_in: int = setting(
        8, "steps before a sequence that refresh a GRU's or LSTM's state", at_least=0, at_most=10_000
    )

    @property
    def usual_needs(self) -> Needs:
        priorities = (self.prioritized, self.priority_alpha, self.priority_beta)
        # Attention's state is too large to store, and its window of earlier steps gives it back exactly.
        burn_in = self.window - 1 if self.memory == "attention" else self.burn_in if self.memory else 0
        length = self._starts + self.n_step - 1
        replayed = Replayed(self.batch, self.capacity, self.warmup, self.updates_per_step, length, *priorities, burn_in)
        return Needs(self.rollout, replayed, senses=self.senses)

    @property
    def _starts(self) -> int:
        return self.sequence if self.memory else 1

    def transitions(self: Any, drawn: Trajectory) -> Transitions:
        return transitions(drawn, self.gamma, self._starts)


def having_seen(state: Any, fresh: Trajectory) -> Any:
    """`state`, with its policy's normaliser brought up to date."""
    return state._replace(policy=state.policy.having_seen(*flatten((fresh.observation, fresh.valid))))


def tracking(targets: Any, networks: Any, tau: float) -> Any:
    return jax.tree.map(lambda old, new: old + tau * (new - old), targets, networks)
