"""A network with its small weights in one vector, so that optimisers run few loops and calls take few arguments."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from paceline.errors import PacelineError
from paceline.maths.distributions import restrict
from paceline.networks.features import Features
from paceline.networks.layers import NoisyMLP
from paceline.networks.torso import Layered

# Copying an array this large out of the vector, and its gradient back in, costs more than a loop of its own.
LARGE = 10_000


class Packing(NamedTuple):
    structure: Any
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # By each array's place in the module.
    fixed: Any  # The module with its weights taken out.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Calls through to the Equinox module that it packs."""

    vector: Any
    large: dict[str, Any]
    packing: Packing = field(metadata={"static": True})
    noise: Any = None  # For its noisy layers.

    @classmethod
    def of(cls, module: Any) -> Self:
        weights, fixed = eqx.partition(module, eqx.is_inexact_array)
        placed, structure = jax.tree.flatten_with_path(weights)
        named = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in placed}
        leaves, fixed_structure = jax.tree.flatten(fixed)
        if any(isinstance(leaf, np.ndarray | jax.Array) for leaf in leaves):
            raise PacelineError("A network's arrays must be floats, to be learned and saved. Hold others as tuples.")
        shapes = tuple((name, array.shape) for name, array in named.items())
        return cls.from_named(Packing(structure, shapes, (fixed_structure, tuple(leaves))), named)

    @classmethod
    def from_named(cls, packing: Packing, named: Mapping[str, Any]) -> Self:
        xp: Any = jnp if any(isinstance(array, jax.core.Tracer) for array in named.values()) else np
        arrays = {name: xp.asarray(named[name], np.float32) for name, _ in packing.shapes}
        small = [array.ravel() for array in arrays.values() if array.size < LARGE]
        large = {name: array for name, array in arrays.items() if array.size >= LARGE}
        return cls(xp.concatenate([np.zeros(0, np.float32), *small]), large, packing)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed.of, (self.module,)  # A module can be copied, but its tree structure cannot.

    @property
    def work(self) -> int:
        """Roughly, the products for one row: a convolution's kernel is used at hundreds of places."""
        products = sum(math.prod(shape) * (100 if len(shape) == 4 else 1) for _, shape in self.packing.shapes)
        return products * getattr(self.outline.head if isinstance(self.outline, Layered) else self.outline, "passes", 1)

    @property
    def module(self) -> Any:
        weights = jax.tree.unflatten(self.packing.structure, self.named().values())
        module = eqx.combine(weights, self.outline)
        if self.noise is None:
            return module
        pieces = jnp.split(self.noise, np.cumsum([each.noise_size for each in _noisy(module)])[:-1], axis=1)
        return eqx.tree_at(
            lambda whole: [each.noise for each in _noisy(whole)], module, pieces, is_leaf=lambda x: x is None
        )

    @property
    def noise_size(self) -> int:
        return sum(each.noise_size for each in _noisy(self.outline))

    def with_noise(self, noise: Float[Array, "#batch noise"]) -> "Packed":
        return replace(self, noise=noise)

    @property
    def outline(self) -> Any:
        """The module with no weights, which costs nothing to get."""
        return jax.tree.unflatten(*self.packing.fixed)

    def named(self) -> dict[str, Any]:
        """Each weight array by its place in the module."""
        ends = np.cumsum([math.prod(shape) for name, shape in self.packing.shapes if name not in self.large], dtype=int)
        traced = isinstance(self.vector, jax.core.Tracer)
        pieces: Any = iter(
            jnp.split(self.vector, ends[:-1]) if traced else np.split(np.asarray(self.vector), ends[:-1])
        )
        shapes = self.packing.shapes
        return {name: self.large[name] if name in self.large else next(pieces).reshape(shape) for name, shape in shapes}

    @property
    def torso(self) -> Any:
        return self.module.torso if isinstance(self.outline, Layered) else None

    @property
    def last(self) -> Any:
        """The module that follows any torso."""
        return module.head if isinstance(module := self.module, Layered) else module

    def embed(self, features: Any) -> Any:
        """What the head reads, for a network with no memory."""
        if (torso := self.torso) is None:
            return features
        return with_vector(features, torso.encode(Features.of(features)))

    def head(self, latent: Any, *others: Any) -> Any:
        """Every mask is applied here, so that acting, losses and targets all obey it."""
        vector, _, allowed = Features.of(latent)
        result = self.last(vector, *others)
        if type(result) is tuple and hasattr(result[0], "sample"):  # With a carry.
            return restrict(result[0], allowed), *result[1:]
        return restrict(result, allowed) if hasattr(result, "sample") else result

    def __call__(self, features: Any, *others: Any) -> Any:
        """`others` is the carry of a network with memory, which then gives its next carry too."""
        if (torso := self.torso) is None or torso.core is None:
            return self.head(self.embed(features), *others)
        latent, carry = self.latent(features, *others)
        return self.head(latent), carry

    def latent(self, features: Any, carry: Any) -> tuple[Any, Any]:
        """What the head reads, and the next carry, which is None with no memory."""
        if carry is None:
            return self.embed(features), None
        vector, carry = self.torso.remember(self.torso.encode(Features.of(features)), carry)
        return with_vector(features, vector), carry


def _noisy(module: Any) -> list[NoisyMLP]:
    nodes = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, NoisyMLP))
    return [node for node in nodes if isinstance(node, NoisyMLP)]


def with_vector(features: Any, vector: Any) -> Any:
    """`vector`, under the same mask as `features`."""
    return Features(vector, (), Features.of(features).allowed).plainest()
