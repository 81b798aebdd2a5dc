"""Making and calling the parts of a network that users write."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Literal

from paceline.errors import PacelineError, name_of
from paceline.networks.convolution import convolve


def own_module(make: Any, *arguments: Any, rng: np.random.Generator) -> Any:
    """What the user's function makes of `arguments` and a key."""
    if isinstance(make, eqx.Module):
        raise PacelineError(
            f"Pass a function that makes your {name_of(make)}, so that the run's seed sets its weights."
        )
    try:
        inspect.signature(make).bind(*arguments, None)
    except TypeError:
        wanted = "(space, key)" if len(arguments) == 1 else "(action_space, width, key)"
        raise PacelineError(f"{name_of(make)} must take {wanted}, and return an Equinox module.") from None
    # Weights in a closure would be neither learned nor saved.
    if not isinstance(module := make(*arguments, jax.random.key(rng.integers(2**31))), eqx.Module):
        raise PacelineError(f"{name_of(make)} must return an Equinox module, but returned {module!r:.80}.")
    return module


def with_quick_convolutions(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a user's function, with its plain 2-D convolutions done by `convolve`."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    if not any(map(_is_plain_convolution, traced.eqns)):
        return function(*arguments)
    values = dict(
        zip([*traced.jaxpr.constvars, *traced.jaxpr.invars], [*traced.consts, *jax.tree.leaves(arguments)], strict=True)
    )

    def read(variables: Any) -> list[Any]:
        return [each.val if isinstance(each, Literal) else values[each] for each in variables]

    for equation in traced.eqns:
        if _is_plain_convolution(equation):
            (x, weight), given = read(equation.invars), equation.params
            (b, c, *place), (o, i, *kernel), (out_b, out_c, *out_place) = given["dimension_numbers"]
            x, weight = x.transpose(b, *place, c), weight.transpose(*kernel, i, o)
            output = convolve(x, weight, given["window_strides"], given["padding"])
            results = [output.transpose(np.argsort([out_b, *out_place, out_c]))]
        else:
            alone = [each for each in equation.invars if not isinstance(each, Literal)]
            piece = traced.jaxpr.replace(
                constvars=[],
                invars=list(dict.fromkeys(alone)),
                outvars=equation.outvars,
                eqns=[equation],
                debug_info=traced.jaxpr.debug_info.with_unknown_names(),
            )
            results = jax.core.eval_jaxpr(piece, [], *read(piece.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), read(traced.jaxpr.outvars))


def _is_plain_convolution(equation: Any) -> bool:
    given = equation.params
    return (
        equation.primitive is jax.lax.conv_general_dilated_p
        and given["lhs_dilation"] == given["rhs_dilation"] == (1, 1)
        and given["feature_group_count"] == given["batch_group_count"] == 1
        and min(map(min, given["padding"])) >= 0
        and equation.outvars[0].aval.dtype == np.float32
    )
