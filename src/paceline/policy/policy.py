"""A policy: pure functions from raw observations to unit actions."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from paceline.data.actions import Interval
from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.maths import Distribution, Mixture, Moments
from paceline.networks.features import encode, feature_count, measurements
from paceline.networks.heads import uniform
from paceline.networks.packed import Packed

Carry = Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Policy:
    """`network(features)` gives a distribution.

    A network with memory has `initial_carry()` for one lane, and `network(features, carry)` gives
    `(distribution, carry)`.
    """

    spaces: Spaces = field(metadata={"static": True})
    network: Packed
    normalizer: Moments | None = None
    epsilon: Any = None  # When exploring, the chance of a uniformly random action.

    @classmethod
    def of(cls, spaces: Spaces, network: Any, *, normalize: bool = False, epsilon: Any = None) -> Self:
        wanted = normalize and measurements(spaces.observations).any()
        normalizer = Moments.start(feature_count(spaces.observations)) if wanted else None
        return cls(spaces, Packed.of(network), normalizer, None if epsilon is None else np.array(epsilon, np.float32))

    def features(self, observation: Tree) -> Float[Array, "batch feature"]:
        features = encode(self.spaces.observations, observation)
        if self.normalizer is None:
            return features
        normalized = jnp.clip(self.normalizer.normalize(features), -10, 10)
        return jnp.where(measurements(self.spaces.observations), normalized, features)

    def having_seen(self, observation: Tree, valid: Bool[Array, " batch"]) -> Self:
        """With its normaliser brought up to date."""
        if self.normalizer is None:
            return self
        return replace(self, normalizer=self.normalizer.update(encode(self.spaces.observations, observation), valid))

    def initial_carry(self, lanes: int) -> Carry:
        carry = getattr(self.network.module, "initial_carry", lambda: None)()
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (lanes, *jnp.shape(leaf))), carry)

    def step(self, observation: Tree, carry: Carry) -> tuple[Distribution, Carry]:
        """The distribution that the policy explores with, and its next carry."""
        features = self.features(observation)
        distribution, carry = (self.network(features), None) if carry is None else self.network(features, carry)
        if self.epsilon is not None:
            distribution = Mixture(distribution, uniform(self.spaces.actions, len(features)), self.epsilon)
        return distribution, carry

    def log_prob(self, distribution: Distribution, action: Tree) -> Float[Array, " batch"]:
        """Of a unit action, as a density in the environment's own units."""
        parts = self.spaces.actions.parts.values()
        stretch = sum(float(np.log(part.radius).sum()) for part in parts if isinstance(part, Interval))
        return distribution.log_prob_taken(action) - stretch

    def weights(self) -> dict[str, np.ndarray]:
        """A copy of every array, by name."""
        arrays = {f"network.{name}": array for name, array in self.network.named().items()}
        if self.normalizer is not None:
            arrays |= {f"normalizer.{name}": array for name, array in self.normalizer._asdict().items()}
        if self.epsilon is not None:
            arrays["epsilon"] = self.epsilon
        return {name: np.array(array) for name, array in arrays.items()}
