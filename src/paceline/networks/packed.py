"""A network whose weights are one vector, so that optimisers make one pass and compiled calls take one argument."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np


class Packing(NamedTuple):
    structure: Any
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    fixed: Any  # The module with its weights taken out.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Calls through to the Equinox module that it packs. As a pytree it has a single leaf."""

    vector: Any
    packing: Packing = field(metadata={"static": True})

    @classmethod
    def of(cls, module: Any) -> Self:
        weights, fixed = eqx.partition(module, eqx.is_inexact_array)
        named, structure = jax.tree.flatten_with_path(weights)
        names = tuple(jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in named)
        vector = np.concatenate([np.ravel(leaf) for _, leaf in named], dtype=np.float32)
        leaves, fixed_structure = jax.tree.flatten(fixed)
        shapes = tuple(leaf.shape for _, leaf in named)
        return cls(vector, Packing(structure, names, shapes, (fixed_structure, tuple(leaves))))

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed.of, (self.module,)  # A module can be copied, but its tree structure cannot.

    @property
    def module(self) -> Any:
        weights = jax.tree.unflatten(self.packing.structure, self.named().values())
        return eqx.combine(weights, jax.tree.unflatten(*self.packing.fixed))

    def named(self) -> dict[str, Any]:
        """Each weight array by its place in the module."""
        ends = np.cumsum([math.prod(shape) for shape in self.packing.shapes])
        traced = isinstance(self.vector, jax.core.Tracer)
        pieces: Any = jnp.split(self.vector, ends[:-1]) if traced else np.split(np.asarray(self.vector), ends[:-1])
        places = zip(self.packing.names, pieces, self.packing.shapes, strict=True)
        return {name: piece.reshape(shape) for name, piece, shape in places}

    def __call__(self, *inputs: Any) -> Any:
        return self.module(*inputs)
