"""Pure functions and small pytrees that algorithms share: returns, distributions, moments and schedules."""

import os

import jax

from paceline.maths.continuous import Beta, Gaussian, SquashedGaussian, Uniform
from paceline.maths.distributions import Categorical, Distribution, Greedy, Joint, Mixture
from paceline.maths.masks import masked_mean, standardize
from paceline.maths.moments import Moments
from paceline.maths.random import noise
from paceline.maths.returns import gae, n_step_return, vtrace
from paceline.maths.schedules import Exponential, Linear, Piecewise, Schedule, value_at

__all__ = [
    "Beta",
    "Categorical",
    "Distribution",
    "Exponential",
    "Gaussian",
    "Greedy",
    "Joint",
    "Linear",
    "Mixture",
    "Moments",
    "Piecewise",
    "Schedule",
    "SquashedGaussian",
    "Uniform",
    "gae",
    "masked_mean",
    "n_step_return",
    "noise",
    "standardize",
    "value_at",
    "vtrace",
]

# We wait for each result at once, so handing the call to another thread only costs time.
if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
    jax.config.update("jax_cpu_enable_async_dispatch", False)
