"""The replay settings that off-policy algorithms share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from paceline.algorithms.base import HER, Losses, Needs, Replayed
from paceline.algorithms.shared import SharedSettings
from paceline.algorithms.transitions import Terms, Transitions, transitions
from paceline.data.actions import Interval
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.errors import PacelineError, name_of
from paceline.maths import Schedule
from paceline.networks.mlp import Activation
from paceline.networks.torso import flatten
from paceline.policy.exploration import Exploration
from paceline.policy.policy import Policy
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
    exploration: Exploration | None = setting(None, "another way to explore, such as 'Boltzmann(0.5)'")
    her: HER | None = setting(None, "hindsight replay: her, or such as 'HER(strategy=final)'")

    @property
    def needs(self) -> Needs:
        return self.usual_needs

    @property
    def usual_needs(self) -> Needs:
        priorities = (self.prioritized, self.priority_alpha, self.priority_beta)
        # Attention's state is too large to store, and its window of earlier steps gives it back exactly.
        burn_in = self.window - 1 if self.memory == "attention" else self.burn_in if self.memory else 0
        length = self._starts + self.n_step - 1
        replayed = Replayed(self.batch, self.capacity, self.warmup, self.updates_per_step, length, *priorities, burn_in)
        replayed = replace(replayed, hindsight=self.her)
        return replace(self.plain_needs(self.rollout), replayed=replayed, exploration=self.exploration)

    @property
    def _starts(self) -> int:
        return self.sequence if self.memory else 1

    def transitions(self: Any, drawn: Trajectory) -> Transitions:
        return transitions(drawn, self.gamma, self._starts)

    def policy(self, state: Any) -> Policy:
        return state.policy

    def observe(self, state: Any, fresh: Trajectory) -> Any:
        return state._replace(policy=state.policy.having_seen(*flatten((fresh.observation, fresh.valid))))

    def critic_loss(self, rows: Transitions, values: Array, target: Array) -> tuple[Array, Losses]:
        """`values` are `[critic, row]`."""
        values, target = rows.real(values), rows.real(jax.lax.stop_gradient(target))
        each, figures = self.row_losses(Terms(((values - target) ** 2).sum(0), values, target, rows.action))
        figures = jax.tree.map(rows.mean, figures | {"q": values.mean(0)}) | {"critic": rows.mean(each, weighted=True)}
        return figures["critic"], figures


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(ReplaySettings):
    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    learning_rate: float | Schedule = setting(3e-4, "Adam's step size", at_least=0)
    hidden: tuple[int, ...] = setting((256, 256), "layer widths of the actor and of each critic", at_least=1)
    activation: Activation = setting("relu", "activation between layers")
    tau: float = setting(0.005, "share of the networks mixed into their targets at each update", above=0, at_most=1)

    def require_bounded(self, spaces: Spaces) -> None:
        if not is_bounded(spaces):
            raise PacelineError(
                f"{name_of(self)} needs actions in a Box of floats with bounds, got {spaces.action}. Use PPO."
            )


def is_bounded(spaces: Spaces) -> bool:
    return all(isinstance(part, Interval) and part.bounded for part in spaces.actions.parts.values())


def every(period: int, count: Array, step: Callable[[Any], Any], state: Any) -> Any:
    """`step(state)` if `count` is a multiple of `period`. A loop of one turn or none copies no weights."""
    if period == 1:
        return step(state)
    return jax.lax.fori_loop(0, (count % period == 0).astype(jnp.int32), lambda _, state: step(state), state)


def tracking(targets: Any, networks: Any, tau: float) -> Any:
    return jax.tree.map(lambda old, new: old + tau * (new - old), targets, networks)
