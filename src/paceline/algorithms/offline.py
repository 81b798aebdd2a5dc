"""What the algorithms for logged experience share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete
from jaxtyping import Array

from paceline.algorithms.base import Losses, Needs
from paceline.algorithms.off_policy import ReplaySettings, is_bounded
from paceline.algorithms.transitions import Transitions
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError, name_of
from paceline.maths import Schedule
from paceline.networks.mlp import Activation
from paceline.networks.packed import Packed
from paceline.policy.policy import Policy
from paceline.settings import setting

stop = jax.lax.stop_gradient


class State(NamedTuple):
    policy: Policy
    others: Any  # The other networks that learn.
    targets: Any
    optimizer: Any


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(ReplaySettings):
    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)
    learning_rate: float | Schedule = setting(3e-4, "Adam's step size", at_least=0)
    hidden: tuple[int, ...] = setting((256, 256), "layer widths of each network", at_least=1)
    activation: Activation = setting("relu", "activation between layers")
    normalize_observations: bool = setting(True, "standardise Box observations by the data's statistics")
    rollout: int = setting(100, "updates in a round, or with an environment the steps of each copy", at_least=1)
    warmup: int = ReplaySettings.default("warmup", 0)

    @property
    def needs(self) -> Needs:
        return replace(self.usual_needs, logged=True)

    def first_policy(self, spaces: Spaces, architecture: Any, rng: Any, epsilon: float | None = None) -> Policy:
        return Policy.of(
            spaces, architecture.build(spaces, rng), normalize=self.normalize_observations, epsilon=epsilon
        )

    def first_state(self, policy: Policy, others: Any, targets: Any) -> State:
        return State(policy, others, targets, self.descent().init((policy.network, others)))

    def descend(
        self, loss: Callable[[Packed, Any], tuple[Array, Losses]], state: State, steps: Array
    ) -> tuple[State, Losses]:
        """One step on all networks at once. Adam treats each weight apart, so this equals a step on each."""
        networks = state.policy.network, state.others
        gradients, losses = jax.grad(loss, (0, 1), has_aux=True)(*networks)
        (network, others), optimizer = self.descent().step(networks, gradients, state.optimizer, steps)
        return State(replace(state.policy, network=network), others, state.targets, optimizer), losses

    def require_bounded(self, spaces: Spaces, *, or_discrete: bool = False) -> bool:
        """Gives whether the actions are Discrete."""
        bounded = is_bounded(spaces)
        if not (bounded or (or_discrete and isinstance(spaces.action, Discrete))):
            wanted = "Discrete or " * or_discrete + "in a Box of floats with bounds"
            raise PacelineError(
                f"{name_of(self)} needs actions that are {wanted}, got {spaces.action}. Use IQL or CRR."
            )
        return not bounded


def log_likelihood(rows: Transitions, distribution: Any) -> Array:
    return rows.real(distribution.log_prob(rows.action))


def repeated(tree: Any, count: int) -> Any:
    """`count` copies of a batch, one after another."""
    return jax.tree.map(lambda column: jnp.tile(column, (count, *[1] * (column.ndim - 1))), tree)


def tau_setting() -> Any:
    return setting(0.005, "share of the networks mixed into their targets at each update", above=0, at_most=1)
