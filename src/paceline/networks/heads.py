"""The built-in networks: from features to a distribution over unit actions, or to values."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from paceline.data.actions import Actions, Choice, Interval
from paceline.data.spaces import Spaces
from paceline.maths import Categorical, Distribution, Gaussian, Greedy, Joint, SquashedGaussian, Uniform
from paceline.networks.features import feature_count
from paceline.networks.mlp import MLP, Activation
from paceline.settings import Settings

Features = Float[Array, "batch feature"]


@dataclass(frozen=True)
class Architecture(Settings):
    """All that a policy file needs to build its network again."""

    head: Literal["stochastic", "squashed", "values", "dueling"]
    hidden: tuple[int, ...]
    activation: Activation

    def build(self, spaces: Spaces, rng: np.random.Generator) -> Any:
        kinds = {"stochastic": StochasticActor, "squashed": SquashedActor, "values": QNetwork, "dueling": QNetwork}
        return kinds[self.head](self, spaces, rng)

    def mlp(self, inputs: int, outputs: int, rng: np.random.Generator, output_gain: float | None = None) -> MLP:
        return MLP((inputs, *self.hidden, outputs), self.activation, rng, output_gain)


class StochasticActor(eqx.Module):
    """For any action space: categorical choices, and Gaussians whose spread does not depend on the state."""

    mlp: MLP
    log_std: list[Any]
    architecture: Architecture = eqx.field(static=True)
    spaces: Spaces = eqx.field(static=True)

    def __init__(self, architecture: Architecture, spaces: Spaces, rng: np.random.Generator) -> None:
        parts = spaces.actions.parts.values()
        # A small last layer starts the policy close to uniform.
        self.mlp = architecture.mlp(feature_count(spaces.observations), sum(map(_width, parts)), rng, output_gain=0.01)
        self.log_std = [np.zeros(part.shape, np.float32) if isinstance(part, Interval) else None for part in parts]
        self.architecture, self.spaces = architecture, spaces

    def with_std(self, std: float) -> Self:
        log_std = [None if each is None else np.full_like(each, math.log(std)) for each in self.log_std]
        return eqx.tree_at(lambda actor: actor.log_std, self, log_std)

    def __call__(self, features: Features) -> Distribution:
        actions = self.spaces.actions
        outputs = jnp.split(self.mlp(features), np.cumsum([*map(_width, actions.parts.values())])[:-1], axis=1)
        leaves = {
            path: _categorical(part, output)
            if isinstance(part, Choice)
            else Gaussian(output.reshape(-1, *part.shape), log_std, part.unit_low, part.unit_high)
            for (path, part), output, log_std in zip(actions.parts.items(), outputs, self.log_std, strict=True)
        }
        return _joined(actions, leaves)


class SquashedActor(eqx.Module):
    """For a bounded Box: a squashed Gaussian whose spread depends on the state."""

    mlp: MLP
    architecture: Architecture = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, architecture: Architecture, spaces: Spaces, rng: np.random.Generator) -> None:
        self.architecture, self.shape = architecture, spaces.actions.parts[()].shape
        self.mlp = architecture.mlp(feature_count(spaces.observations), 2 * math.prod(self.shape), rng)

    def __call__(self, features: Features) -> SquashedGaussian:
        mean, log_std = (half.reshape(-1, *self.shape) for half in jnp.split(self.mlp(features), 2, axis=1))
        return SquashedGaussian(mean, jnp.clip(log_std, -20, 2))


class QNetwork(eqx.Module):
    """For Discrete actions: the value of each."""

    mlp: MLP
    architecture: Architecture = eqx.field(static=True)

    def __init__(self, architecture: Architecture, spaces: Spaces, rng: np.random.Generator) -> None:
        outputs = _width(spaces.actions.parts[()]) + (architecture.head == "dueling")
        self.mlp, self.architecture = architecture.mlp(feature_count(spaces.observations), outputs, rng), architecture

    def __call__(self, features: Features) -> Greedy:
        outputs = self.mlp(features)
        if self.architecture.head == "values":
            return Greedy(outputs)
        # Wang et al., 2016, eq. 9. Unlike the paper, the two streams share every hidden layer.
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return Greedy(value + advantages - advantages.mean(1, keepdims=True))


class Critics(eqx.Module):
    """Independent estimates of the value of a continuous action."""

    members: list[MLP]

    def __init__(self, architecture: Architecture, spaces: Spaces, rng: np.random.Generator, count: int) -> None:
        inputs = feature_count(spaces.observations) + _width(spaces.actions.parts[()])
        self.members = [architecture.mlp(inputs, 1, rng) for _ in range(count)]

    def __call__(self, features: Features, action: Array) -> Float[Array, "critic batch"]:
        inputs = jnp.concatenate([features, action.reshape(len(action), -1)], axis=1)
        return jnp.stack([member(inputs)[:, 0] for member in self.members])


def uniform(actions: Actions, batch: int) -> Distribution:
    """Every action equally likely."""
    leaves = {
        path: _categorical(part, jnp.zeros((batch, _width(part)), jnp.float32))
        if isinstance(part, Choice)
        else Uniform(jnp.zeros((batch, *part.shape), jnp.float32))
        for path, part in actions.parts.items()
    }
    return _joined(actions, leaves)


def _width(part: Interval | Choice) -> int:
    return int(part.counts.sum()) if isinstance(part, Choice) else math.prod(part.shape)


def _categorical(part: Choice, outputs: Array) -> Categorical:
    """Entries with fewer choices than the rest are padded with impossible ones."""
    possible = np.arange(part.counts.max()) < part.counts[..., None]
    if possible.all():
        return Categorical(outputs.reshape(-1, *possible.shape))
    return Categorical(jnp.where(possible, outputs[:, np.cumsum(possible).reshape(possible.shape) - 1], -jnp.inf))


def _joined(actions: Actions, leaves: dict[Any, Any]) -> Distribution:
    return Joint(actions.nest(leaves.__getitem__)) if actions.nested else leaves[()]
