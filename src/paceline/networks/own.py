"""Making the parts of a network that users write."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from paceline.errors import PacelineError, name_of


def own_module(make: Any, *arguments: Any, rng: np.random.Generator) -> Any:
    """What the user's function makes of `arguments` and a key."""
    if isinstance(make, eqx.Module):
        raise PacelineError(
            f"Pass a function that makes your {name_of(make)}, so that the run's seed sets its weights."
        )
    # Weights in a closure would be neither learned nor saved.
    if not isinstance(module := make(*arguments, jax.random.key(rng.integers(2**31))), eqx.Module):
        raise PacelineError(f"{name_of(make)} must return an Equinox module, but returned {module!r:.80}.")
    return module
