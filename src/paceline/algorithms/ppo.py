"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Losses, Needs, Update, flatten
from paceline.algorithms.optimizer import Adam
from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.maths import Schedule, gae, masked_mean, standardize, value_at
from paceline.maths.random import generator, shuffles
from paceline.networks.features import feature_count
from paceline.networks.heads import Architecture
from paceline.networks.mlp import Activation
from paceline.networks.packed import Packed
from paceline.policy.policy import Policy
from paceline.settings import Settings, setting

_FIGURES = ("policy", "value", "entropy", "kl", "clip_fraction")


class State(NamedTuple):
    policy: Policy
    critic: Packed
    optimizer: Any
    kl_penalty: Any


class Rows(NamedTuple):
    features: Array
    action: Tree
    old_log_prob: Array
    old_value: Array
    advantage: Array
    target: Array
    valid: Array


class Progress(NamedTuple):
    networks: tuple[Packed, Packed]
    optimizer: Any
    totals: Array
    gradient_steps: Array
    stopped: Array


@dataclass(frozen=True, kw_only=True)
class PPO(Settings):
    """On-policy, for any action space. The first one to try when steps are cheap."""

    STARTING_VALUES = ("initial_std", "kl_penalty")

    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    learning_rate: float | Schedule = setting(3e-4, "Adam's step size", at_least=0)
    hidden: tuple[int, ...] = setting((64, 64), "layer widths of the actor and of the critic", at_least=1)
    activation: Activation = setting("tanh", "activation between layers")
    rollout: int = setting(128, "steps of each copy in a round", at_least=1)
    epochs: int = setting(10, "passes over each round's rows", at_least=1, at_most=10_000)
    minibatch: int = setting(64, "most rows in a gradient step", at_least=1)
    gae_lambda: float = setting(0.95, "GAE's trade of bias against variance", at_least=0, at_most=1)
    clip: float | Schedule | None = setting(0.2, "how far the probability ratio may move from 1", above=0)
    entropy_weight: float | Schedule = setting(0.0, "weight of the entropy bonus", at_least=0)
    value_weight: float = setting(0.5, "weight of the value loss", at_least=0)
    max_grad_norm: float | None = setting(0.5, "longer gradients are scaled down to this", above=0)
    initial_std: float = setting(1.0, "first spread of continuous actions, where the bounds are -1 and 1", above=0)
    normalize_observations: bool = setting(True, "standardise Box observations by running statistics")
    normalize_rewards: bool = setting(True, "divide rewards by the running deviation of the return")
    normalize_advantages: bool = setting(True, "standardise each round's advantages")
    value_clip: float | None = setting(None, "how far a value may move in a round", above=0)
    dual_clip: float | None = setting(None, "largest ratio that counts for a negative advantage", above=1)
    kl_penalty: float | None = setting(None, "first weight of an adaptive KL penalty", above=0)
    kl_target: float = setting(0.01, "the KL a round that the penalty aims for", above=0)
    kl_stop: float | None = setting(None, "end the round's updates at a minibatch with more KL than this", above=0)
    recompute_advantages: bool = setting(False, "estimate advantages again before each epoch")

    @property
    def needs(self) -> Needs:
        return Needs(self.rollout, scale_rewards=self.gamma if self.normalize_rewards else None)

    @property
    def _adam(self) -> Adam:
        return Adam(self.learning_rate, self.max_grad_norm, epsilon=1e-5)

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        rng, architecture = generator(key), Architecture("stochastic", self.hidden, self.activation)
        actor = architecture.build(spaces, rng).with_std(self.initial_std)
        policy = Policy.of(spaces, actor, normalize=self.normalize_observations)
        critic = Packed.of(architecture.mlp(feature_count(spaces.observations), 1, rng, output_gain=1))
        return State(policy, critic, self._adam.init((policy.network, critic)), np.float32(self.kl_penalty or 0))

    def policy(self, state: State) -> Policy:
        return state.policy

    def loss(
        self, networks: tuple[Packed, Packed], rows: Rows, steps: Array, kl_penalty: Array
    ) -> tuple[Array, Losses]:
        actor, critic = networks
        distribution, value = actor(rows.features), critic(rows.features)[:, 0]
        log_ratio = jnp.where(rows.valid, distribution.log_prob(rows.action) - rows.old_log_prob, 0)
        ratio = jnp.exp(jnp.minimum(log_ratio, 20))  # An infinite ratio would give a NaN gradient even when clipped.
        clip = np.inf if self.clip is None else value_at(self.clip, steps)
        gain = jnp.minimum(ratio * rows.advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * rows.advantage)  # Eq. 7.
        if self.dual_clip is not None:  # Ye et al., 2020, eq. 5.
            gain = jnp.where(rows.advantage < 0, jnp.maximum(gain, self.dual_clip * rows.advantage), gain)
        error = (value - rows.target) ** 2
        if self.value_clip is not None:
            held = rows.old_value + jnp.clip(value - rows.old_value, -self.value_clip, self.value_clip)
            error = jnp.maximum(error, (held - rows.target) ** 2)
        entropy, kl = distribution.entropy(), _kl(log_ratio)
        total = -gain + self.value_weight * error - value_at(self.entropy_weight, steps) * entropy  # Eq. 9.
        if self.kl_penalty is not None:
            total += kl_penalty * kl  # Eq. 8.
        figures = zip(
            _FIGURES, (-gain, error, entropy, kl, (jnp.abs(ratio - 1) > clip).astype(jnp.float32)), strict=True
        )
        return masked_mean(total, rows.valid), {name: masked_mean(each, rows.valid) for name, each in figures}

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        fresh = trajectories["fresh"]
        flat: Trajectory = flatten(fresh)
        features, next_features = state.policy.features(flat.observation), state.policy.features(flat.next_observation)

        def estimate(critic: Packed) -> tuple[Array, Array, Array]:
            value, next_value = (critic(each).reshape(fresh.valid.shape) for each in (features, next_features))
            advantage = gae(fresh, value, next_value, self.gamma, self.gae_lambda)
            scaled = standardize(advantage, fresh.valid) if self.normalize_advantages else advantage
            return flatten((value, scaled, value + advantage))

        old_log_prob = state.policy.network(features).log_prob(flat.action)
        rows = Rows(features, flat.action, old_log_prob, *estimate(state.critic), flat.valid)
        count, size = flat.valid.sum(dtype=jnp.int32), min(self.minibatch, len(features))
        minibatches = -(-count // size)

        def epoch(progress: Progress, order: Array | None) -> tuple[Progress, None]:
            current = rows
            if self.recompute_advantages:
                _, advantage, target = estimate(progress.networks[1])
                current = rows._replace(advantage=advantage, target=target)
            if order is None:
                return self._descend(progress, current, steps, state.kl_penalty), None

            def minibatch(loop: tuple[Array, Progress]) -> tuple[Array, Progress]:
                # Dealt out like cards, so that no minibatch is left with only a few rows.
                places = loop[0] + minibatches * np.arange(size, dtype=np.int32)
                picked = order[jnp.minimum(places, count - 1)]
                chosen = jax.tree.map(lambda column: column[picked], current)._replace(valid=places < count)
                return loop[0] + 1, self._descend(loop[1], chosen, steps, state.kl_penalty)

            loop = (jnp.int32(0), progress)
            return jax.lax.while_loop(lambda loop: (loop[0] < minibatches) & ~loop[1].stopped, minibatch, loop)[1], None

        orders = shuffles(key, flat.valid, self.epochs) if size < len(features) else None
        totals = jnp.zeros(len(_FIGURES), jnp.float32)
        start = Progress((state.policy.network, state.critic), state.optimizer, totals, jnp.int32(0), jnp.array(False))
        end = jax.lax.scan(epoch, start, orders, self.epochs)[0]

        actor, critic = end.networks
        losses = dict(zip(_FIGURES, end.totals / jnp.maximum(end.gradient_steps, 1), strict=True))
        losses |= {"gradient_steps": end.gradient_steps, "learning_rate": value_at(self.learning_rate, steps)}
        penalty = state.kl_penalty
        if self.kl_penalty is not None:  # Section 4.
            kl = masked_mean(_kl(actor(features).log_prob(flat.action) - old_log_prob), flat.valid)
            penalty = jnp.select(
                [kl > 1.5 * self.kl_target, kl < self.kl_target / 1.5], [penalty * 2, penalty / 2], penalty
            )
            losses["kl_penalty"] = penalty = jnp.clip(penalty, 1e-6, 1e6)
        # Only now, so that the whole update saw observations exactly as acting did.
        policy = replace(state.policy, network=actor).having_seen(flat.observation, flat.valid)
        return State(policy, critic, end.optimizer, penalty), losses, None

    def _descend(self, progress: Progress, rows: Rows, steps: Array, kl_penalty: Array) -> Progress:
        gradients, figures = jax.grad(self.loss, has_aux=True)(progress.networks, rows, steps, kl_penalty)
        networks, optimizer = self._adam.step(progress.networks, gradients, progress.optimizer, steps)
        totals = progress.totals + jnp.stack([figures[name] for name in _FIGURES])
        stepped = Progress(networks, optimizer, totals, progress.gradient_steps + 1, progress.stopped)
        if self.kl_stop is None:
            return stepped
        stop = progress.stopped | (figures["kl"] > self.kl_stop)
        return jax.tree.map(lambda old, new: jnp.where(stop, old, new), progress, stepped)._replace(stopped=stop)


def _kl(log_ratio: Array) -> Array:
    """Unlike the paper, KL(old, new) is estimated from the actions taken. This estimate is never negative."""
    return jnp.expm1(jnp.minimum(log_ratio, 20)) - log_ratio
