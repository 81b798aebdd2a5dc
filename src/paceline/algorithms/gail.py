"""Generative adversarial imitation learning (Ho and Ermon, 2016), with PPO in place of TRPO."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from paceline.algorithms.base import Losses, Needs, Replayed
from paceline.algorithms.minibatches import Minibatches
from paceline.algorithms.optimizer import Adam
from paceline.algorithms.ppo import Proximal
from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.maths import masked_mean
from paceline.maths.random import generator
from paceline.networks.heads import Architecture, usual_encoder
from paceline.networks.packed import Packed
from paceline.networks.torso import flatten
from paceline.policy.policy import Policy
from paceline.settings import setting


class State(NamedTuple):
    judge: Policy  # Not one that acts: a normaliser, and a network from an observation and an action to a logit.
    optimizer: Any
    figures: Losses


@dataclass(frozen=True)
class Discriminator:
    """A reward part, which pays for looking like the expert. The environment's own reward is not learned from."""

    hidden: tuple[int, ...]
    learning_rate: float
    minibatch: int
    favours: str

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        network = Architecture("critic", self.hidden, "tanh", usual_encoder(spaces)).build(spaces, generator(key))
        judge, figures = Policy.of(spaces, network, normalize=True), ("discriminator", "accuracy", "imitation")
        return State(judge, Adam(self.learning_rate).init(judge.network), dict.fromkeys(figures, np.float32(0)))

    def rewards(self, state: State, rows: Trajectory, steps: Array) -> Float[Array, "time lane"]:
        logits = _logits(state.judge, *flatten((rows.observation, rows.action))).reshape(rows.reward.shape)
        # The paper's -log D is never negative, so it also pays for not ending an episode.
        return jax.nn.softplus(logits) if self.favours == "lasting" else jax.nn.log_sigmoid(logits)

    def update(
        self, state: State, fresh: Trajectory, shown: Trajectory, steps: Array, key: PRNGKeyArray
    ) -> tuple[State, Array]:
        flat, expert = flatten(fresh), flatten(shown)
        judge = state.judge.having_seen(flat.observation, flat.valid).having_seen(expert.observation, expert.valid)

        def loss(network: Packed, take: Any) -> tuple[Array, Losses]:
            # Each of the policy's rows is dealt out with one of the expert's.
            _, (*own, place), valid = take(None, (flat.observation, flat.action, jnp.arange(len(flat.valid))))
            theirs = jax.tree.map(lambda column: column[place % len(column)], (expert.observation, expert.action))
            ours, experts = (_logits(replace(judge, network=network), *rows) for rows in (own, theirs))
            error = masked_mean(jax.nn.softplus(ours) + jax.nn.softplus(-experts), valid)  # Eq. 17.
            return error, {
                "discriminator": error,
                "accuracy": masked_mean(0.5 * (ours < 0) + 0.5 * (experts > 0), valid),
            }

        network, optimizer, figures, _ = Minibatches(judge, fresh, self.minibatch, 1).descend(
            loss, judge.network, Adam(self.learning_rate), state.optimizer, 1, steps, key
        )
        rewards = self.rewards(state := State(replace(judge, network=network), optimizer, figures), fresh, steps)
        return state._replace(figures=figures | {"imitation": masked_mean(rewards, fresh.valid)}), rewards


@dataclass(frozen=True, kw_only=True)
class GAIL(Proximal):
    """On-policy, for any action space. It learns to act like the episodes in `data`, and needs no reward."""

    discriminator_hidden: tuple[int, ...] = setting((64, 64), "its layer widths", at_least=1)
    discriminator_learning_rate: float = setting(3e-4, "its step size", at_least=0)
    discriminator_minibatch: int = setting(256, "most of the policy's rows in one of its steps", at_least=1)
    demonstrations: int = setting(1_024, "the expert's rows that are drawn for each round", at_least=1, at_most=10**6)
    favours: Literal["lasting", "ending"] = setting("lasting", "rewards are positive, or negative")

    @property
    def needs(self) -> Needs:
        own = self.discriminator_hidden, self.discriminator_learning_rate, self.discriminator_minibatch, self.favours
        shown, usual = Replayed(self.demonstrations, 1_000_000, 0, 1, bootstraps=False), self.usual_needs
        return replace(usual, rewards=(Discriminator(*own), *usual.rewards), demonstrations=shown)


def _logits(judge: Policy, view: Tree, action: Tree) -> Float[Array, " row"]:
    """High for the expert. Actions are clipped, as the expert's were, or that alone would tell them apart."""
    return judge.network(judge.features(view), judge.spaces.actions.clipped(action))[0]
