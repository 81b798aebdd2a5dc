"""A network with its small weights in one vector, so that optimisers run few loops and calls take few arguments."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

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

    @classmethod
    def of(cls, module: Any) -> Self:
        weights, fixed = eqx.partition(module, eqx.is_inexact_array)
        placed, structure = jax.tree.flatten_with_path(weights)
        named = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in placed}
        leaves, fixed_structure = jax.tree.flatten(fixed)
        shapes = tuple((name, array.shape) for name, array in named.items())
        return cls.from_named(Packing(structure, shapes, (fixed_structure, tuple(leaves))), named)

    @classmethod
    def from_named(cls, packing: Packing, named: Mapping[str, Any]) -> Self:
        arrays = {name: np.asarray(named[name], np.float32) for name, _ in packing.shapes}
        small = [array.ravel() for array in arrays.values() if array.size < LARGE]
        large = {name: array for name, array in arrays.items() if array.size >= LARGE}
        return cls(np.concatenate([np.zeros(0, np.float32), *small]), large, packing)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed.of, (self.module,)  # A module can be copied, but its tree structure cannot.

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.packing.shapes)

    @property
    def module(self) -> Any:
        weights = jax.tree.unflatten(self.packing.structure, self.named().values())
        return eqx.combine(weights, jax.tree.unflatten(*self.packing.fixed))

    def named(self) -> dict[str, Any]:
        """Each weight array by its place in the module."""
        ends = np.cumsum([math.prod(shape) for name, shape in self.packing.shapes if name not in self.large], dtype=int)
        traced = isinstance(self.vector, jax.core.Tracer)
        pieces: Any = iter(
            jnp.split(self.vector, ends[:-1]) if traced else np.split(np.asarray(self.vector), ends[:-1])
        )
        shapes = self.packing.shapes
        return {name: self.large[name] if name in self.large else next(pieces).reshape(shape) for name, shape in shapes}

    def __call__(self, *inputs: Any) -> Any:
        return self.module(*inputs)
