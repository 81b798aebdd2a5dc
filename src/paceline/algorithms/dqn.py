"""Deep Q-learning (Mnih et al., 2015), with double Q-learning, dueling heads, n-step returns and priorities."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Update
from paceline.algorithms.off_policy import ReplaySettings, default
from paceline.algorithms.transitions import Terms
from paceline.data.actions import Interval
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.errors import PacelineError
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
class DQN(ReplaySettings):
    """Off-policy, for whole-number actions. It reuses each step many times."""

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

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        if any(isinstance(part, Interval) for part in spaces.actions.parts.values()):
            raise PacelineError(f"DQN needs Discrete actions, got {spaces.action}. Use PPO, or SAC for a bounded Box.")
        network = self.architecture("dueling" if self.dueling else "values", spaces).build(spaces, generator(key))
        policy = Policy.of(spaces, network, epsilon=value_at(self.epsilon, 0))
        return State(policy, policy.network, self.descent().init(policy.network))

    def policy(self, state: State) -> Policy:
        return state.policy

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows, online = self.transitions(trajectories["replayed"]), state.policy.network
        next_values = state.target.head(rows.latents(state.policy, state.target)[1])

        def loss(network: Packed) -> tuple[Array, tuple[Any, Array]]:
            now, later = rows.latents(state.policy, network)
            best = (network.head(later) if self.double else next_values).mode()  # Van Hasselt et al., 2016, eq. 4.
            target = rows.real(rows.reward + rows.discount * next_values.value_of(best))
            value = rows.real(network.head(now).value_of(rows.action))
            error = jnp.abs(value - target)
            huber = jnp.where(error < 1, error**2 / 2, error - 0.5)
            each, figures = self.row_losses(Terms(huber, value, target, rows.action))
            return rows.mean(each, weighted=True), (jax.tree.map(rows.mean, figures | {"q": value}), value - target)

        (td_loss, (figures, errors)), gradients = jax.value_and_grad(loss, has_aux=True)(online)
        online, optimizer = self.descent(self.max_grad_norm).step(online, gradients, state.optimizer, steps)
        sync = optimizer.updates % self.target_sync_updates == 0
        target_network = jax.tree.map(lambda new, old: jnp.where(sync, new, old), online, state.target)
        policy = replace(state.policy, network=online, epsilon=value_at(self.epsilon, steps))
        losses = figures | {"td": td_loss, "epsilon": policy.epsilon}
        return State(policy, target_network, optimizer), losses, rows.by_draw(errors)
