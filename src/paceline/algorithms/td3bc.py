"""TD3 with a behaviour-cloning term (Fujimoto and Gu, 2021)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Losses, Update
from paceline.algorithms.off_policy import tracking
from paceline.algorithms.offline import OfflineSettings, stop, tau_setting
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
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


@dataclass(frozen=True, kw_only=True)
class TD3BC(OfflineSettings):
    """For continuous actions with bounds."""

    tau: float = tau_setting()
    alpha: float = setting(2.5, "weight of value against cloning; 0 is behaviour cloning", at_least=0)
    target_noise: float = setting(
        0.2, "spread of the noise on target actions, which is cut at 2.5 times that", at_least=0
    )
    actor_every: int = setting(2, "updates of the critics for each of the actor and the targets", at_least=1)

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        self.require_bounded(spaces)
        rng, architecture = generator(key), self.architecture("deterministic", spaces)
        policy = self.first_policy(spaces, architecture, rng)
        critics = Packed.of(Critics(architecture, spaces, policy.latent_width, rng, count=2))
        optimizers = map(self.descent().init, (policy.network, critics))
        return State(policy, critics, (policy.network, critics), *optimizers, np.zeros(2, np.float32))  # type: ignore[call-arg]

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows, network = self.transitions(trajectories["replayed"]), state.policy.network
        logged = side_by_side(rows.action)
        noise = self.target_noise * jnp.clip(jax.random.normal(key, logged.shape), -2.5, 2.5)

        def critic_loss(critics: Packed, actor: Packed) -> tuple[Array, tuple[Losses, Any]]:
            now, later = rows.latents(state.policy, actor)
            next_action = jnp.clip(side_by_side(state.targets[0].head(later).mode()) + noise, -1, 1)
            target = rows.reward + rows.discount * state.targets[1](later, next_action).min(0)
            error, figures = self.critic_loss(rows, critics(now, logged), target)
            return error, (figures, now)

        slopes = jax.grad(critic_loss, (0, 1), has_aux=True)
        (gradients, torso_gradients), (losses, now) = slopes(state.critics, network)
        critics, optimizer = self.descent().step(state.critics, gradients, state.critic_optimizer, steps)

        def actor_loss(actor: Packed) -> tuple[Array, Array]:
            action = side_by_side(actor.head(now).mode())
            value, cloning = critics(now, action, 1)[0], rows.mean(((action - logged) ** 2).mean(1))
            total = cloning - self.alpha * rows.mean(value) / stop(rows.mean(jnp.abs(value)) + 1e-8)  # Eqs. 3 and 5.
            return total, jnp.stack([total, cloning])

        def actor_step(_: Array, before: tuple) -> tuple:
            actor, targets, actor_optimizer, _ = before
            gradients, figures = jax.grad(actor_loss, has_aux=True)(actor)
            if actor.torso is not None:  # As in SAC, only the critics train a torso.
                gradients = jax.tree.map(jnp.add, gradients, torso_gradients)
            actor, actor_optimizer = self.descent().step(actor, gradients, actor_optimizer, steps)
            return actor, tracking(targets, (actor, critics), self.tau), actor_optimizer, figures

        # A loop of one turn or none works in place, where a branch would copy the weights.
        turns = (state.critic_optimizer.updates % self.actor_every == 0).astype(jnp.int32)
        before = network, state.targets, state.actor_optimizer, state.actor_losses
        actor, targets, actor_optimizer, figures = jax.lax.fori_loop(0, turns, actor_step, before)
        stepped = State(replace(state.policy, network=actor), critics, targets, actor_optimizer, optimizer, figures)
        return stepped, losses | {"actor": figures[0], "cloning": figures[1]}, None
