"""Proves, from its trace, that a function is a polynomial of low degree.

Sampling its derivatives could not: they would miss a saturation or a jump elsewhere.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

# Operations that are linear in their floats. An index or a condition is constant, or of
# infinite degree, as it then comes from a comparison or a rounding.
_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "copy"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "pad", "tile"),
    *("concatenate", "split", "stack", "unstack", "slice", "gather", "pvary"),
    *("dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add"),
}


def _degree(equation: Any, given: list[float]) -> float:
    name, params = equation.primitive.name, equation.params
    if not any(given):
        return 0
    if name in _LINEAR:
        return max(given)
    if name in ("mul", "dot_general"):
        return sum(given)
    if name == "div" and not given[1]:
        return given[0]
    if name == "convert_element_type":
        real = jnp.issubdtype(params["new_dtype"], jnp.floating)
        return given[0] if real else math.inf
    power = {"square": 2, "integer_pow": params.get("y")}.get(name)
    if name == "pow" and isinstance(equation.invars[1], Literal):
        power = float(np.asarray(equation.invars[1].val))
    if power in (0, 1, 2):
        return power and power * given[0]
    return math.inf


def degrees(
    traced: ClosedJaxpr, of_arguments: Sequence[float], of_closure: Sequence[float] = ()
) -> list[float]:
    """Bounds each result's degree, given those of the inputs. It is inf if unknown."""
    jaxpr = traced.jaxpr
    known = dict(zip(jaxpr.invars, of_arguments, strict=True))
    known |= dict(zip(jaxpr.constvars, of_closure, strict=False))

    def read(atoms: Sequence[Any]) -> list[float]:
        return [0 if isinstance(x, Literal) else known.get(x, 0) for x in atoms]

    for equation in jaxpr.eqns:
        given, results = read(equation.invars), equation.outvars
        if equation.primitive.name == "jit" and any(given):
            found = degrees(equation.params["jaxpr"], given)
        else:
            found = [_degree(equation, given)] * len(results)
        known |= dict(zip(results, found, strict=True))
    return read(jaxpr.outvars)
