"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Losses, Update
from paceline.algorithms.minibatches import Minibatches
from paceline.algorithms.on_policy import GradientSettings, lag_ratios, sampled_kl
from paceline.algorithms.teams import standardized
from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.maths import Moments, Schedule, gae, masked_mean, standardize, value_at, vtrace
from paceline.maths.compiling import whole_rows
from paceline.networks.features import Features
from paceline.networks.packed import Packed
from paceline.networks.torso import flatten, over_rows
from paceline.policy.policy import Policy
from paceline.settings import setting

# A critic fits the noise in a large global state sooner than its signal, unless that state is made faint.
STATE_SCALE = 0.2


class State(NamedTuple):
    policy: Policy
    critic: Packed
    optimizer: Any
    kl_penalty: Any
    moments: Moments | None = None  # Of a game's global state, if the critic sees it.


class Rows(NamedTuple):
    action: Tree
    old_log_prob: Array
    old_value: Array
    advantage: Array
    target: Array
    state: Array | None = None


class Terms(NamedTuple):
    """What a user's own loss is given, for each row of a minibatch."""

    loss: Array  # PPO's own.
    distribution: Any
    action: Tree
    log_prob: Array
    ratio: Array
    advantage: Array
    value: Array
    target: Array
    entropy: Array


class Progress(NamedTuple):
    networks: tuple[Packed, Packed]
    optimizer: Any
    totals: Any
    gradient_steps: Array
    stopped: Array


@dataclass(frozen=True, kw_only=True)
class Proximal(GradientSettings):
    """All of PPO but what it asks of the loop. If that has a global state, the critic sees it."""

    STARTING_VALUES = ("initial_std", "kl_penalty")

    epochs: int = setting(10, "passes over each round's rows", at_least=1, at_most=10_000)
    minibatch: int = setting(64, "most rows in a gradient step", at_least=1)
    gae_lambda: float = setting(0.95, "GAE's trade of bias against variance", at_least=0, at_most=1)
    clip: float | Schedule | None = setting(0.2, "how far the probability ratio may move from 1", above=0)
    value_clip: float | None = setting(None, "how far a value may move in a round", above=0)
    dual_clip: float | None = setting(None, "largest ratio that counts for a negative advantage", above=1)
    kl_penalty: float | None = setting(None, "first weight of an adaptive KL penalty", above=0)
    kl_target: float = setting(0.01, "the KL a round that the penalty aims for", above=0)
    kl_stop: float | None = setting(None, "end the round's updates at a minibatch with more KL than this", above=0)
    recompute_advantages: bool = setting(False, "estimate advantages again before each epoch")

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        (policy, mlp), width = self.first_networks(spaces, key), spaces.team.state_width
        mlp.weights[0] = np.pad(mlp.weights[0], ((0, width), (0, 0)))  # It starts blind to any state.
        critic = Packed.of(mlp)
        optimizer, penalty = self.descent().init((policy.network, critic)), np.float32(self.kl_penalty or 0)
        return State(policy, critic, optimizer, penalty, Moments.start(width) if width else None)

    def estimates(self, fresh: Trajectory, value: Array, next_value: Array, ratios: Any) -> tuple[Array, Array]:
        """Advantages and value targets. There are `ratios` only where an older policy acted."""
        if ratios is not None:
            return vtrace(fresh, value, next_value, ratios, self.gamma, self.gae_lambda)
        advantage = gae(fresh, value, next_value, self.gamma, self.gae_lambda)
        return advantage, value + advantage

    def objective(
        self, distribution: Any, value: Array, rows: Rows, valid: Array, steps: Array, kl_penalty: Array
    ) -> tuple[Array, Losses]:
        log_prob = jnp.where(valid, distribution.log_prob(rows.action), 0)
        log_ratio = jnp.where(valid, log_prob - rows.old_log_prob, 0)
        ratio = jnp.exp(jnp.minimum(log_ratio, 20))  # An infinite ratio would give a NaN gradient even when clipped.
        clip = np.inf if self.clip is None else value_at(self.clip, steps)
        gain = jnp.minimum(ratio * rows.advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * rows.advantage)  # Eq. 7.
        if self.dual_clip is not None:  # Ye et al., 2020, eq. 5.
            gain = jnp.where(rows.advantage < 0, jnp.maximum(gain, self.dual_clip * rows.advantage), gain)
        error = (value - rows.target) ** 2
        if self.value_clip is not None:
            held = rows.old_value + jnp.clip(value - rows.old_value, -self.value_clip, self.value_clip)
            error = jnp.maximum(error, (held - rows.target) ** 2)
        entropy, kl = distribution.entropy(), sampled_kl(log_ratio)
        total = -gain + self.value_weight * error - value_at(self.entropy_weight, steps) * entropy  # Eq. 9.
        if self.kl_penalty is not None:
            total += kl_penalty * kl  # Eq. 8.
        terms = Terms(total, distribution, rows.action, log_prob, ratio, rows.advantage, value, rows.target, entropy)
        total, figures = self.row_losses(terms)
        clipped = (jnp.abs(ratio - 1) > clip).astype(jnp.float32)
        figures |= {"policy": -gain, "value": error, "entropy": entropy, "kl": kl, "clip_fraction": clipped}
        return masked_mean(total, valid), {name: masked_mean(each, valid) for name, each in figures.items()}

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        fresh, policy = trajectories["fresh"], state.policy
        flat: Trajectory = flatten(fresh)
        minibatches = Minibatches(policy, fresh, self.minibatch, self.sequence)
        moments = state.moments
        states = [moments and STATE_SCALE * standardized(moments, each) for each in (fresh.state, fresh.next_state)]

        def assess(actor: Packed, critic: Packed) -> Rows:
            now, later = policy.latents(actor, fresh)
            value, next_value = (
                over_rows(partial(_value, critic), *each) for each in zip((now, later), states, strict=True)
            )
            distribution = actor.head(flatten(now))
            advantage, target = self.estimates(fresh, value, next_value, lag_ratios(policy, distribution, fresh))
            scaled = standardize(advantage, fresh.valid) if self.normalize_advantages else advantage
            log_prob = distribution.log_prob(flat.action)
            return whole_rows(Rows(flat.action, log_prob, *flatten((value, scaled, target, states[0]))))

        @jax.jit  # So that it is traced once, though it is called for its shapes too.
        def slopes(networks: tuple[Packed, Packed], rows: Rows, order: Any, number: Array) -> tuple[Any, Losses]:
            def loss(networks: tuple[Packed, Packed]) -> tuple[Array, Losses]:
                actor, critic = networks
                latent, chosen, valid = minibatches.take(actor, rows, order, number)
                value = _value(critic, latent, chosen.state)
                return self.objective(actor.head(latent), value, chosen, valid, steps, state.kl_penalty)

            return jax.grad(loss, has_aux=True)(networks)

        def epoch(progress: Progress, order: Any) -> tuple[Progress, None]:
            rows = first
            if self.recompute_advantages:
                rows = assess(*progress.networks)._replace(old_log_prob=first.old_log_prob, old_value=first.old_value)

            def minibatch(loop: tuple[Array, Progress]) -> tuple[Array, Progress]:
                gradients, figures = slopes(loop[1].networks, rows, order, loop[0])
                return loop[0] + 1, self._descend(loop[1], gradients, figures, steps)

            loop = (jnp.int32(0), progress)
            if order is None:
                return minibatch(loop)[1], None
            return jax.lax.while_loop(lambda at: (at[0] < minibatches.count) & ~at[1].stopped, minibatch, loop)[1], None

        networks, orders = (policy.network, state.critic), minibatches.orders(key, self.epochs)
        first = assess(*networks)
        names = sorted(jax.eval_shape(slopes, networks, first, None if orders is None else orders[0], jnp.int32(0))[1])
        start = Progress(networks, state.optimizer, jnp.zeros(len(names), jnp.float32), jnp.int32(0), jnp.array(False))
        end = jax.lax.scan(epoch, start, orders, self.epochs)[0]

        actor, critic = end.networks
        losses = dict(zip(names, end.totals / jnp.maximum(end.gradient_steps, 1), strict=True))
        losses["gradient_steps"] = end.gradient_steps
        if self.optimizer is None or callable(self.optimizer):  # A ready-made one has a rate of its own.
            losses["learning_rate"] = value_at(self.learning_rate, steps)
        penalty = state.kl_penalty
        if self.kl_penalty is not None:  # Section 4.
            kl = masked_mean(sampled_kl(assess(actor, critic).old_log_prob - first.old_log_prob), flat.valid)
            penalty = jnp.select(
                [kl > 1.5 * self.kl_target, kl < self.kl_target / 1.5], [penalty * 2, penalty / 2], penalty
            )
            losses["kl_penalty"] = penalty = jnp.clip(penalty, 1e-6, 1e6)
        # Only now, so that the whole update saw observations exactly as acting did.
        policy = replace(policy, network=actor).having_seen(flat.observation, flat.valid)
        return (
            State(policy, critic, end.optimizer, penalty, moments and moments.update(flat.state, flat.valid)),
            losses,
            None,
        )

    def _descend(self, progress: Progress, gradients: Any, figures: Losses, steps: Array) -> Progress:
        descent = self.descent(self.max_grad_norm, epsilon=1e-5)
        networks, optimizer = descent.step(progress.networks, gradients, progress.optimizer, steps)
        totals = progress.totals + jnp.stack([figures[name] for name in sorted(figures)])
        stepped = Progress(networks, optimizer, totals, progress.gradient_steps + 1, progress.stopped)
        if self.kl_stop is None:
            return stepped
        stop = progress.stopped | (figures["kl"] > self.kl_stop)
        return jax.tree.map(lambda old, new: jnp.where(stop, old, new), progress, stepped)._replace(stopped=stop)


@dataclass(frozen=True, kw_only=True)
class PPO(Proximal):
    """On-policy, for any action space. The first one to try when steps are cheap."""


def _value(critic: Packed, latent: Any, state: Array | None) -> Array:
    return critic(latent if state is None else jnp.concatenate([Features.of(latent).vector, state], axis=1))[:, 0]
