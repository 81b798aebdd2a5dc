"""Deep Q-learning (Mnih et al., 2015), with double Q-learning, dueling heads, n-step returns and priorities."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Update, transitions
from paceline.algorithms.off_policy import ReplaySettings, default
from paceline.algorithms.optimizer import Adam
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.errors import PacelineError
from paceline.maths import Linear, Schedule, value_at
from paceline.maths.distributions import pick
from paceline.maths.random import generator
from paceline.networks.heads import Architecture
from paceline.networks.mlp import Activation
from paceline.networks.packed import Packed
from paceline.policy.policy import Policy
from paceline.settings import setting


class State(NamedTuple):
    policy: Policy
    target: Packed
    optimizer: Any


@dataclass(frozen=True, kw_only=True)
class DQN(ReplaySettings):
    """Off-policy, for Discrete actions. It reuses each step many times."""

    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    learning_rate: float | Schedule = setting(5e-4, "Adam's step size", at_least=0)
    hidden: tuple[int, ...] = setting((128, 128), "layer widths", at_least=1)
    activation: Activation = setting("relu", "activation between layers")
    epsilon: float | Schedule = setting(Linear(1.0, 0.05, 20_000), "chance of a random action", at_least=0, at_most=1)
    double: bool = setting(True, "the online network picks the action that the target network values")
    dueling: bool = setting(True, "learn a state's value and each action's advantage apart")
    target_sync_updates: int = setting(250, "updates between copies to the target network", at_least=1, at_most=10**9)
    max_grad_norm: float | None = setting(10.0, "longer gradients are scaled down to this", above=0)
    batch: int = default("batch", 64)
    updates_per_step: float = default("updates_per_step", 0.25)
    capacity: int = default("capacity", 100_000)
    n_step: int = default("n_step", 3)

    @property
    def _adam(self) -> Adam:
        return Adam(self.learning_rate, self.max_grad_norm)

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        if not isinstance(spaces.action, Discrete):
            raise PacelineError(f"DQN needs Discrete actions, got {spaces.action}. Use PPO, or SAC for a bounded Box.")
        architecture = Architecture("dueling" if self.dueling else "values", self.hidden, self.activation)
        policy = Policy.of(spaces, architecture.build(spaces, generator(key)), epsilon=value_at(self.epsilon, 0))
        return State(policy, policy.network, self._adam.init(policy.network))

    def policy(self, state: State) -> Policy:
        return state.policy

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows, online = transitions(trajectories["replayed"], self.gamma), state.policy.network
        features, next_features = state.policy.features(rows.observation), state.policy.features(rows.next_observation)
        next_values = state.target(next_features).values
        # Van Hasselt et al., 2016, eq. 4.
        best = pick(next_values, online(next_features).mode()) if self.double else next_values.max(1)
        target = rows.reward + rows.discount * best

        def loss(network: Packed) -> tuple[Array, Array]:
            value = pick(network(features).values, rows.action)
            error = jnp.abs(value - target)
            return jnp.mean(rows.weight * jnp.where(error < 1, error**2 / 2, error - 0.5)), value  # Huber's loss.

        (td_loss, value), gradients = jax.value_and_grad(loss, has_aux=True)(online)
        online, optimizer = self._adam.step(online, gradients, state.optimizer, steps)
        sync = optimizer.updates % self.target_sync_updates == 0
        target_network = jax.tree.map(lambda new, old: jnp.where(sync, new, old), online, state.target)
        policy = replace(state.policy, network=online, epsilon=value_at(self.epsilon, steps))
        losses = {"td": td_loss, "q": value.mean(), "epsilon": policy.epsilon}
        return State(policy, target_network, optimizer), losses, value - target
