"""The deterministic policy gradient, which DDPG, TD3 and TD3+BC share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Losses, Update
from paceline.algorithms.off_policy import every, tracking
from paceline.algorithms.transitions import Transitions
from paceline.data.spaces import Spaces
from paceline.maths.random import generator
from paceline.networks.packed import Packed
from paceline.networks.values import Critics, side_by_side
from paceline.policy.policy import Policy
from paceline.settings import setting


class State(NamedTuple):
    policy: Policy
    critics: Packed
    targets: tuple[Packed, Packed]
    actor_optimizer: Any
    critic_optimizer: Any
    actor_losses: Any  # At its latest step.


def first_state(
    algorithm: Any, spaces: Spaces, key: PRNGKeyArray, critics: int, figures: int = 1, **options: Any
) -> State:
    """`options` are the policy's."""
    rng, architecture = generator(key), algorithm.architecture("deterministic", spaces)
    policy = Policy.of(spaces, architecture.build(spaces, rng), **options)
    values = Packed.of(Critics(architecture, spaces, policy.latent_width, rng, critics))
    optimizers = map(algorithm.descent().init, (policy.network, values))
    return State(policy, values, (policy.network, values), *optimizers, np.zeros(figures, np.float32))  # type: ignore[call-arg]


def stepped(
    algorithm: Any,
    state: State,
    rows: Transitions,
    steps: Array,
    key: PRNGKeyArray,
    objective: Callable[[Array, Array], Losses] | None = None,
    *,
    target_noise: float = 0.0,
    actor_every: int = 1,
) -> Update:
    """`objective(action, value)` gives the actor's figures, of which it descends "actor". The default is -value."""
    network, taken, descent = state.policy.network, jnp.clip(side_by_side(rows.action), -1, 1), algorithm.descent()
    noise = target_noise and target_noise * jnp.clip(jax.random.normal(key, taken.shape), -2.5, 2.5)  # TD3, eq. 14.

    def critic_loss(critics: Packed, actor: Packed) -> tuple[Array, tuple[Any, ...]]:
        now, later = rows.latents(state.policy, actor)
        next_action = jnp.clip(side_by_side(state.targets[0].head(later).mode()) + noise, -1, 1)
        target, values = rows.reward + rows.discount * state.targets[1](later, next_action).min(0), critics(now, taken)
        error, figures = algorithm.critic_loss(rows, values, target)
        return error, (figures, now, jnp.abs(values - target).mean(0))

    slopes = jax.grad(critic_loss, (0, 1), has_aux=True)
    (gradients, torso_gradients), (losses, now, errors) = slopes(state.critics, network)
    critics, optimizer = descent.step(state.critics, gradients, state.critic_optimizer, steps)

    @jax.jit  # So that it is traced once, though it is called for its names too.
    def actor_loss(actor: Packed) -> tuple[Array, Losses]:
        action = side_by_side(actor.head(now).mode())
        value = critics(now, action, 1)[0]
        figures = objective(action, value) if objective else {"actor": -rows.mean(value)}
        return figures["actor"], figures

    def actor_step(before: tuple) -> tuple:
        actor, targets, actor_optimizer, _ = before
        gradients, figures = jax.grad(actor_loss, has_aux=True)(actor)
        if actor.torso is not None:  # As in SAC, only the critics train a torso.
            gradients = jax.tree.map(jnp.add, gradients, torso_gradients)
        actor, actor_optimizer = descent.step(actor, gradients, actor_optimizer, steps)
        return (
            actor,
            tracking(targets, (actor, critics), algorithm.tau),
            actor_optimizer,
            jnp.stack([*figures.values()]),
        )

    before = network, state.targets, state.actor_optimizer, state.actor_losses
    actor, targets, actor_optimizer, figures = every(actor_every, state.critic_optimizer.updates, actor_step, before)
    losses |= dict(zip(jax.eval_shape(actor_loss, network)[1], figures, strict=True))
    after = State(replace(state.policy, network=actor), critics, targets, actor_optimizer, optimizer, figures)
    return after, losses, rows.by_draw(errors)


def noise_setting() -> Any:
    return setting(0.2, "spread of the noise on target actions, which is cut at 2.5 times that", at_least=0)


def delay_setting(default: int) -> Any:
    return setting(default, "updates of the critics for each of the actor", at_least=1)
