"""Curiosity: a bonus for what a model of its own cannot yet predict. Only learning sees it, and never a statistic."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from paceline.algorithms.base import Losses
from paceline.algorithms.minibatches import Minibatches
from paceline.algorithms.optimizer import Adam
from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.maths import Moments, Schedule, masked_mean, value_at
from paceline.maths.random import generator
from paceline.networks.actors import StochasticActor
from paceline.networks.heads import Architecture, usual_encoder
from paceline.networks.packed import Packed
from paceline.networks.torso import flatten
from paceline.networks.values import encoded
from paceline.policy.policy import Policy
from paceline.settings import Call, setting


class State(NamedTuple):
    embedder: Policy  # Not one that acts: a normaliser, and a network from observations to vectors.
    others: Any  # The other networks that learn.
    fixed: Any
    optimizer: Any
    moments: Moments  # Of the surprise.
    figures: Losses


@dataclass(frozen=True)
class Curiosity(Call):
    """A kind adds `first_others`, and `errors`, which gives each row's surprise and its loss."""

    DESCRIPTION = "ICM(...) or RND(...)"

    weight: float | Schedule = setting(0.1, "the bonus for a surprise of the usual size so far", at_least=0)
    learning_rate: float = setting(1e-3, "Adam's step size", at_least=0)
    hidden: tuple[int, ...] = setting((64, 64), "layer widths of its networks", at_least=1)
    features: int = setting(32, "width of the vectors that are predicted", at_least=1, at_most=8_192)
    minibatch: int = setting(64, "most rows in a gradient step; each new row is used once", at_least=1)

    def init(self: Any, spaces: Spaces, key: PRNGKeyArray) -> State:
        rng = generator(key)
        architecture = Architecture("vector", self.hidden, "relu", usual_encoder(spaces), atoms=self.features)
        embedder = Policy.of(spaces, architecture.build(spaces, rng), normalize=True)
        others, fixed = self.first_others(architecture, spaces, rng)
        optimizer = Adam(self.learning_rate).init((embedder.network, others))
        return State(
            embedder, others, fixed, optimizer, Moments.start(1), dict.fromkeys(("bonus", "curiosity"), np.float32(0))
        )

    def rewards(self, state: State, rows: Trajectory, steps: Array) -> Float[Array, "time lane"]:
        return rows.reward + self._bonus(state.moments, self._surprise(state, flatten(rows)), steps).reshape(
            rows.reward.shape
        )

    def update(
        self: Any, state: State, fresh: Trajectory, shown: Any, steps: Array, key: PRNGKeyArray
    ) -> tuple[State, Array]:
        """Gives also the rewards of the new rows, from before it learned them."""
        flat = flatten(fresh)
        state = state._replace(embedder=(embedder := state.embedder.having_seen(flat.next_observation, flat.valid)))
        surprise = self._surprise(state, flat)
        bonus = self._bonus(moments := state.moments.update(surprise[:, None], flat.valid), surprise, steps)

        def loss(networks: tuple[Packed, Any], take: Any) -> tuple[Array, Losses]:
            _, rows, valid = take(None, (flat.observation, flat.action, flat.next_observation))
            own = state._replace(embedder=replace(embedder, network=networks[0]), others=networks[1])
            return (error := masked_mean(self.errors(own, *rows)[1], valid)), {"curiosity": error}

        (network, others), optimizer, figures, count = Minibatches(embedder, fresh, self.minibatch, 1).descend(
            loss, (embedder.network, state.others), Adam(self.learning_rate), state.optimizer, 1, steps, key
        )
        figures |= {"bonus": masked_mean(bonus, flat.valid)}
        figures = jax.tree.map(lambda new, old: jnp.where(count > 0, new, old), figures, state.figures)
        after = State(replace(embedder, network=network), others, state.fixed, optimizer, moments, figures)
        return after, fresh.reward + bonus.reshape(fresh.reward.shape)

    def _surprise(self: Any, state: State, rows: Trajectory) -> Float[Array, " row"]:
        return jnp.where(rows.valid, self.errors(state, rows.observation, rows.action, rows.next_observation)[0], 0)

    def _bonus(self, moments: Moments, surprise: Array, steps: Array) -> Array:
        """Divided by the running root mean square, so that `weight` means the same on any task."""
        return value_at(self.weight, steps) * surprise / jnp.sqrt(moments.variance[0] + moments.mean[0] ** 2 + 1e-12)


@dataclass(frozen=True)
class RND(Curiosity):
    """Random network distillation (Burda et al., 2019). Unlike the paper, one critic values both kinds of reward."""

    def first_others(self, architecture: Architecture, spaces: Spaces, rng: np.random.Generator) -> tuple[None, Packed]:
        return None, Packed.of(architecture.build(spaces, rng))

    def errors(self, state: State, view: Tree, action: Tree, next_view: Tree) -> tuple[Array, Array]:
        features = state.embedder.features(next_view)
        squares = ((state.embedder.network(features) - state.fixed(features)) ** 2).mean(1)
        return squares, squares


@dataclass(frozen=True)
class ICM(Curiosity):
    """The intrinsic curiosity module (Pathak et al., 2017). Unlike there, only the inverse model shapes features."""

    forward_share: float = setting(0.2, "the forward model's share of the loss", above=0, below=1)

    def first_others(self, architecture: Architecture, spaces: Spaces, rng: np.random.Generator) -> tuple[Any, None]:
        inverse = StochasticActor(architecture, spaces, 2 * self.features, rng)
        return (
            Packed.of(inverse),
            Packed.of(architecture.mlp(self.features + spaces.actions.width, self.features, rng)),
        ), None

    def errors(self, state: State, view: Tree, action: Tree, next_view: Tree) -> tuple[Array, Array]:
        (inverse, forward), embedder, actions = state.others, state.embedder, state.embedder.spaces.actions
        now, later, action = (
            *(embedder.network(embedder.features(each)) for each in (view, next_view)),
            actions.clipped(action),
        )
        guessed = -inverse(jnp.concatenate([now, later], axis=1)).log_prob(action)  # Eq. 3.
        now, later = jax.lax.stop_gradient((now, later))
        squares = ((forward(jnp.concatenate([now, encoded(actions, action)], axis=1)) - later) ** 2).sum(
            1
        ) / 2  # Eq. 5.
        return squares, (1 - self.forward_share) * guessed + self.forward_share * squares  # Eq. 7.
