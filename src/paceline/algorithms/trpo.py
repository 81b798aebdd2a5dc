"""Trust region policy optimisation (Schulman et al., 2015)."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from paceline.algorithms.base import Losses
from paceline.algorithms.natural import Natural
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class TRPO(Natural):
    """On-policy, for any action space. It takes a natural step only as far as that helps and stays within `max_kl`."""

    backtrack: float = setting(0.8, "factor that shortens a step that is refused", above=0, below=1)
    backtracks: int = setting(10, "lengths to try before taking no step", at_least=1, at_most=1_000)

    def step_share(self, surrogate: Callable[[Array], tuple[Array, Losses]], limit: Array) -> Array:
        """The line search of appendix C."""
        before = surrogate(jnp.float32(0))[0]

        def refused(tries: Array) -> Array:
            loss, figures = surrogate(self.backtrack**tries)
            return (tries < self.backtracks) & ~((loss < before) & (figures["kl"] <= limit))

        tries = jax.lax.while_loop(refused, lambda tries: tries + 1, jnp.float32(0))
        return jnp.where(tries < self.backtracks, self.backtrack**tries, 0)
