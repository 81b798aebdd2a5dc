"""A policy: pure functions from views to unit actions."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from paceline.data.actions import Interval
from paceline.data.layout import Tree
from paceline.data.preprocess import ClipRewards
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.maths import Distribution, Mixture, Moments
from paceline.maths.compiling import split_rows
from paceline.maths.distributions import restrict
from paceline.maths.masks import where_lanes
from paceline.networks.actors import uniform
from paceline.networks.features import Features, Inputs
from paceline.networks.packed import Packed, with_vector
from paceline.networks.torso import Carry, Layered, flatten, for_lanes, over_rows

_ROWS_AT_ONCE = 16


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
        policy = cls(spaces, Packed.of(network), None, None if epsilon is None else np.array(epsilon, np.float32))
        wanted = (normalize or spaces.view.normalizes) and policy.inputs.measurements.any()
        return replace(policy, normalizer=Moments.start(policy.inputs.width)) if wanted else policy

    @property
    def inputs(self) -> Inputs:
        outline = self.network.outline
        return Inputs(self.spaces, outline.torso.images if isinstance(outline, Layered) else ())

    @property
    def remembers(self) -> bool:
        """Whether it has one of the memory cores, which learning can unroll."""
        return isinstance(outline := self.network.outline, Layered) and outline.torso.core is not None

    @property
    def latent_width(self) -> int:
        """Of the vector that the network's head reads."""
        return self.inputs.width if (torso := self.network.torso) is None else torso.width

    def features(self, view: Tree) -> Any:
        """`[batch, feature]`, or with images or masks `Features`. Networks take either."""
        inputs = self.inputs
        features = inputs.encode(view)
        if self.normalizer is not None:
            normalized = jnp.clip(self.normalizer.normalize(features.vector), *self.spaces.view.normalized_bounds)
            features = features._replace(vector=jnp.where(inputs.measurements, normalized, features.vector))
        return split_rows(features.plainest())

    def having_seen(self, view: Tree, valid: Bool[Array, " batch"]) -> Self:
        """With its normaliser brought up to date."""
        if self.normalizer is None:
            return self
        return replace(self, normalizer=self.normalizer.update(self.inputs.encode(view).vector, valid))

    def paid(self, rows: Trajectory) -> Trajectory:
        """With the rewards that are learned from."""
        clip = self.spaces.senses.preprocess.find(ClipRewards)
        return rows._replace(reward=jnp.clip(rows.reward, -clip.limit, clip.limit)) if clip else rows

    def initial_carry(self, lanes: int) -> Carry:
        return for_lanes(getattr(self.network.module, "initial_carry", lambda: None)(), lanes)

    def step(self, view: Tree, carry: Carry) -> tuple[Distribution, Carry]:
        """The distribution that the policy explores with, and its next carry."""
        features = self.features(view)
        distribution, carry = (self.network(features), None) if carry is None else self.network(features, carry)
        if self.epsilon is not None:
            vector, _, allowed = Features.of(features)
            random = restrict(uniform(self.spaces.actions, len(vector)), allowed)
            distribution = Mixture(distribution, random, self.epsilon)
        return distribution, carry

    def latents(self, network: Packed, rows: Trajectory, anew: Any = None) -> tuple[Any, Any]:
        """What the head of `network` reads at each row's observation, and at its next one, as `[time, lane, ...]`.

        Memory starts from the first of `rows.carry`, and is empty at the next observations that `anew` marks.
        Compiling drops a result that is not used.
        """
        now, later = (over_rows(self.features, views) for views in (rows.observation, rows.next_observation))
        if not self.remembers:
            embedded = over_rows(network.embed, now)
            if not Features.of(now).images:
                return embedded, over_rows(network.embed, later)
            return embedded, with_vector(later, _reusing(network, now, Features.of(embedded).vector, later))
        torso, (vectors, _, after) = network.torso, self.unroll(network, rows)
        if anew is not None:
            after = jax.vmap(where_lanes, (0, None, 0))(anew, self.initial_carry(anew.shape[1]), after)
        next_vectors = over_rows(
            lambda each, carry: torso.remember(torso.encode(Features.of(each)), carry)[0], later, after
        )
        return with_vector(now, vectors), with_vector(later, next_vectors)

    def unroll(self, network: Packed, rows: Trajectory) -> tuple[Array, Carry, Carry]:
        """Each row's latent vector, and the carries before and after it."""

        def run(views: Tree, first: Any, valid: Any, carry: Carry) -> tuple[Array, Carry, Carry]:
            encoded = over_rows(lambda each: network.torso.encode(Features.of(self.features(each))), views)
            return network.torso.unroll(encoded, first, valid, carry)

        if rows.carry is None:
            carry = self.initial_carry(rows.valid.shape[1])
        else:
            carry = jax.tree.map(lambda column: column[0], rows.carry)
        if rows.burn_in is not None:  # Kapturowski et al., 2019, section 3.
            views, real = rows.burn_in
            after = run(views, jnp.zeros_like(real), real, carry)[2]
            carry = jax.lax.stop_gradient(jax.tree.map(lambda column: column[-1], after))
        return run(rows.observation, rows.first, rows.valid, carry)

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


def _reusing(network: Packed, now: Features, vectors: Array, later: Features) -> Array:
    """The vectors of `later`, with no gradient. Nearly all are the following row's, and images are costly to encode."""
    network, known = jax.lax.stop_gradient((network, flatten(jnp.roll(vectors, -1, axis=0))))
    same = [(a[:-1] == b[1:]).all(range(2, a.ndim)) for a, b in zip(*map(jax.tree.leaves, (later, now)), strict=True)]
    new, rows = jnp.pad(~jnp.stack(same).all(0), ((0, 1), (0, 0)), constant_values=True).ravel(), flatten(later)
    order = jnp.pad(jnp.argsort(~new), (0, _ROWS_AT_ONCE), "edge")

    def fill(number: Array, known: Array) -> Array:
        some = jax.lax.dynamic_slice(order, [number * _ROWS_AT_ONCE], [_ROWS_AT_ONCE])
        return known.at[some].set(network.torso.encode(jax.tree.map(lambda column: column[some], rows)))

    return jax.lax.fori_loop(0, -(-new.sum() // _ROWS_AT_ONCE), fill, known).reshape(vectors.shape)
