"""Deep Q-learning (Mnih et al., 2015), with double Q-learning, dueling heads, n-step returns and priorities."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Losses, Needs, Update
from paceline.algorithms.off_policy import ReplaySettings, having_seen
from paceline.algorithms.transitions import Terms, Transitions
from paceline.data.actions import Interval
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.errors import PacelineError, name_of
from paceline.maths import Linear, Schedule, value_at
from paceline.maths.random import generator
from paceline.networks.mlp import Activation
from paceline.networks.packed import Packed
from paceline.policy.policy import Policy
from paceline.settings import setting


class State(NamedTuple):
    policy: Policy
    target: Packed
    optimizer: Any


@dataclass(frozen=True, kw_only=True)
class ValueSettings(ReplaySettings):
    """What Q-learning is made of, for one agent or a team."""

    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    learning_rate: float | Schedule = setting(5e-4, "Adam's step size", at_least=0)
    hidden: tuple[int, ...] = setting((128, 128), "layer widths", at_least=1)
    activation: Activation = setting("relu", "activation between layers")
    epsilon: float | Schedule = setting(Linear(1.0, 0.05, 20_000), "chance of a random action", at_least=0, at_most=1)
    double: bool = setting(True, "the online network picks the action that the target network values")
    dueling: bool = setting(True, "learn a state's value and each action's advantage apart")
    target_sync_updates: int = setting(250, "updates between copies to the target network", at_least=1, at_most=10**9)
    max_grad_norm: float | None = setting(10.0, "longer gradients are scaled down to this", above=0)
    batch: int = ReplaySettings.default("batch", 64)
    updates_per_step: float = ReplaySettings.default("updates_per_step", 0.25)
    capacity: int = ReplaySettings.default("capacity", 100_000)
    n_step: int = ReplaySettings.default("n_step", 3)

    def first_policy(self, spaces: Spaces, rng: np.random.Generator) -> Policy:
        if any(isinstance(part, Interval) for part in spaces.actions.parts.values()):
            raise PacelineError(
                f"{name_of(self)} needs Discrete actions, got {spaces.action}. Use PPO, or SAC for a bounded Box."
            )
        network = self.architecture("dueling" if self.dueling else "values", spaces).build(spaces, rng)
        return Policy.of(spaces, network, epsilon=value_at(self.epsilon, 0))

    def td_loss(self, rows: Transitions, value: Array, target: Array) -> tuple[Array, tuple[Losses, Array]]:
        value, target = rows.real(value), rows.real(target)
        error = jnp.abs(value - target)
        huber = jnp.where(error < 1, error**2 / 2, error - 0.5)
        each, figures = self.row_losses(Terms(huber, value, target, rows.action))
        return rows.mean(each, weighted=True), (jax.tree.map(rows.mean, figures | {"q": value}), value - target)

    def descend(self, loss: Callable[[Any], Any], online: Any, target: Any, optimizer: Any, steps: Array) -> tuple:
        """The next online and target networks and optimiser, the figures, and each row's error."""
        (td_loss, (figures, errors)), gradients = jax.value_and_grad(loss, has_aux=True)(online)
        online, optimizer = self.descent(self.max_grad_norm).step(online, gradients, optimizer, steps)
        sync = optimizer.updates % self.target_sync_updates == 0
        target = jax.tree.map(lambda new, old: jnp.where(sync, new, old), online, target)
        return online, target, optimizer, figures | {"td": td_loss}, errors


@dataclass(frozen=True, kw_only=True)
class QLearning(ValueSettings):
    """All of DQN but what it asks of the loop."""

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        policy = self.first_policy(spaces, generator(key))
        return State(policy, policy.network, self.descent().init(policy.network))

    def policy(self, state: State) -> Policy:
        return state.policy

    def observe(self, state: State, fresh: Trajectory) -> State:
        return having_seen(state, fresh)

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows, policy = self.transitions(trajectories["replayed"]), state.policy
        next_values = state.target.head(rows.latents(policy, state.target)[1])

        def loss(network: Packed) -> tuple[Array, tuple[Losses, Array]]:
            now, later = rows.latents(policy, network)
            best = (network.head(later) if self.double else next_values).mode()  # Van Hasselt et al., 2016, eq. 4.
            target = rows.reward + rows.discount * next_values.value_of(best)
            return self.td_loss(rows, network.head(now).value_of(rows.action), target)

        online, target, optimizer, losses, errors = self.descend(
            loss, policy.network, state.target, state.optimizer, steps
        )
        policy = replace(policy, network=online, epsilon=value_at(self.epsilon, steps))
        return State(policy, target, optimizer), losses | {"epsilon": policy.epsilon}, rows.by_draw(errors)


@dataclass(frozen=True, kw_only=True)
class DQN(QLearning):
    """Off-policy, for whole-number actions. It reuses each step many times."""

    @property
    def needs(self) -> Needs:
        return self.usual_needs
