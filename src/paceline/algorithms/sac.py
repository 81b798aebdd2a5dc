"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, "Algorithms and Applications")."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Needs, Update
from paceline.algorithms.off_policy import ReplaySettings, having_seen, tracking
from paceline.algorithms.transitions import Terms
from paceline.data.actions import Interval
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.errors import PacelineError
from paceline.maths import Schedule, noise
from paceline.maths.random import generator
from paceline.networks.mlp import Activation
from paceline.networks.packed import Packed
from paceline.networks.values import Critics
from paceline.policy.policy import Policy
from paceline.settings import setting


class State(NamedTuple):
    policy: Policy
    critics: Packed
    targets: Packed
    log_temperature: Any
    actor_optimizer: Any  # Of the temperature too.
    critic_optimizer: Any


@dataclass(frozen=True, kw_only=True)
class SAC(ReplaySettings):
    """Off-policy, for continuous actions with bounds. The first one to try when steps are costly."""

    STARTING_VALUES = ("temperature",)

    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    learning_rate: float | Schedule = setting(3e-4, "Adam's step size", at_least=0)
    hidden: tuple[int, ...] = setting((256, 256), "layer widths of the actor and of each critic", at_least=1)
    activation: Activation = setting("relu", "activation between layers")
    tau: float = setting(0.005, "share of the critics mixed into their targets at each update", above=0, at_most=1)
    temperature: float = setting(1.0, "first weight of entropy against reward", above=0)
    learn_temperature: bool = setting(True, "adjust the temperature to reach the target entropy")
    target_entropy: float | None = setting(None, "in unit actions; none is -1 for each dimension")

    @property
    def needs(self) -> Needs:
        return self.usual_needs

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        if not all(isinstance(part, Interval) and part.bounded for part in spaces.actions.parts.values()):
            raise PacelineError(f"SAC needs actions in a Box of floats with bounds, got {spaces.action}. Use PPO.")
        rng, architecture = generator(key), self.architecture("squashed", spaces)
        policy = Policy.of(spaces, architecture.build(spaces, rng), epsilon=0)
        critics = Packed.of(Critics(architecture, spaces, policy.latent_width, rng, count=2))
        log_temperature = np.float32(math.log(self.temperature))
        optimizers = self.descent().init((policy.network, log_temperature)), self.descent().init(critics)
        return State(policy, critics, critics, log_temperature, *optimizers)

    def policy(self, state: State) -> Policy:
        return state.policy

    def observe(self, state: State, fresh: Trajectory) -> State:
        return having_seen(state, fresh)

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        # With n_step above 1, only the last step of a target earns the entropy bonus.
        rows, network = self.transitions(trajectories["replayed"]), state.policy.network
        dimensions, temperature = state.policy.spaces.actions.width, jnp.exp(state.log_temperature)
        target_entropy = -dimensions if self.target_entropy is None else self.target_entropy
        actor_noise, next_noise = noise(key, (2, len(rows.reward), dimensions))

        # A torso is shared, and only the critics train it (Yarats et al., 2021).
        def critic_loss(critics: Packed, actor: Packed) -> tuple[Array, tuple[Any, ...]]:
            now, later = rows.latents(state.policy, actor)
            later = jax.lax.stop_gradient(later)
            next_action, next_log_prob = network.head(later).sample_with_log_prob(next_noise)
            next_value = state.targets(later, next_action).min(0) - temperature * next_log_prob  # Eq. 3.
            target, values = rows.reward + rows.discount * next_value, critics(now, rows.action)
            squares = 0.5 * ((values - target) ** 2).sum(0)  # Eq. 5.
            each, figures = self.row_losses(Terms(squares, values, target, rows.action))
            figures = jax.tree.map(rows.mean, figures | {"q": values.mean(0)})
            return rows.mean(each, weighted=True), (now, figures, jnp.abs(values - target).mean(0))

        slopes = jax.value_and_grad(critic_loss, (0, 1), has_aux=True)
        (critic_error, (now, figures, errors)), (gradients, torso_gradients) = slopes(state.critics, network)
        critics, critic_optimizer = self.descent().step(state.critics, gradients, state.critic_optimizer, steps)

        # The actor climbs the critics as they were, so that the two gradients can be computed side by side.
        def actor_loss(actor: Packed) -> tuple[Array, Array]:
            action, log_prob = actor.head(now).sample_with_log_prob(actor_noise)
            return rows.mean(temperature * log_prob - state.critics(now, action).min(0)), -rows.mean(log_prob)  # Eq. 9.

        (actor_error, entropy), gradients = jax.value_and_grad(actor_loss, has_aux=True)(network)
        if network.torso is not None:
            gradients = jax.tree.map(jnp.add, gradients, torso_gradients)
        # Eq. 18. Unlike the paper, we step in the temperature's logarithm, which keeps it positive.
        slope = entropy - target_entropy
        (actor, log_temperature), actor_optimizer = self.descent().step(
            (network, state.log_temperature), (gradients, slope), state.actor_optimizer, steps
        )
        log_temperature = log_temperature if self.learn_temperature else state.log_temperature

        targets = tracking(state.targets, critics, self.tau)
        losses = figures | {
            "critic": critic_error,
            "actor": actor_error,
            "entropy": entropy,
            "temperature": temperature,
        }
        policy = replace(state.policy, network=actor)
        return (
            State(policy, critics, targets, log_temperature, actor_optimizer, critic_optimizer),
            losses,
            rows.by_draw(errors),
        )
