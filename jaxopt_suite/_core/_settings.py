"""Fields of a module that are settings, each declared once with its range.

The module's constructor refuses a wrong type, or a Python number out of range, by the
field's name. A traced number cannot raise, so `invalid` tests the same range.
"""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_suite._core import _checks as checks

Module = TypeVar("Module")
# A user's number on the way in, and a scalar array in a method's code.
Real = Any
# A number, or a function that gives one for the dtype's eps.
Default = float | Callable[[float], float] | None


class _Range(NamedTuple):
    low: float
    high: float
    ends: str
    fallback: Default


def checked(check_fn: Callable[[str, Any], Any], **options: Any) -> Any:
    """A field that holds `check_fn(name, value)`. `options` go to `eqx.field`."""
    field = eqx.field(
        converter=lambda value: check_fn(field.name.lstrip("_"), value), **options
    )
    return field


def real(
    low: float = 0,
    high: float = math.inf,
    ends: str = "[)",
    *,
    optional: bool = False,
    if_none: Default = None,
    **options: Any,
) -> Any:
    """A number in an interval, which may be traced.

    It may be None if it is `optional`, or if `in_dtype` is to put in `if_none`.
    """

    def check(name: str, value: Any) -> Any:
        if value is None and (optional or if_none is not None):
            return None
        return jnp.asarray(checks.scalar(name, value, low, high, ends))

    return checked(
        check, metadata={"range": _Range(low, high, ends, if_none)}, **options
    )


def positive(*, optional: bool = False) -> Any:
    """A finite number above 0, which may be traced."""
    return real(ends="()", optional=optional)


def rtol(if_none: Default = math.sqrt) -> Any:
    """A relative tolerance. By default None is the root of eps."""
    return real(if_none=if_none)


def atol() -> Any:
    """An absolute tolerance. None is 0, so that a problem's scale changes nothing."""
    return real(if_none=0.0)


def count(least: int = 0) -> Any:
    """A static integer."""
    return checked(lambda name, value: checks.count(name, value, least))


def flag(**options: Any) -> Any:
    """A static boolean."""
    return checked(checks.flag, **options)


def choice(*options: str) -> Any:
    """One of some strings."""
    return checked(lambda name, value: checks.choice(name, value, options) or value)


def linear_solver(**options: Any) -> Any:
    """None, or a lineax solver."""
    return checked(lambda _, value: checks.linear_solver(value) or value, **options)


def _ranges(module: Any) -> dict[str, _Range]:
    fields = dataclasses.fields(module)
    return {x.name: x.metadata["range"] for x in fields if "range" in x.metadata}


def in_dtype(module: Module, dtype: DTypeLike) -> Module:
    """Returns the module with its numbers in one dtype, and with their defaults."""
    module = copy.copy(module)
    for name, limits in _ranges(module).items():
        if (value := getattr(module, name)) is None:
            value = limits.fallback
        if callable(value):
            value = value(float(jnp.finfo(dtype).eps))
        if value is not None:
            object.__setattr__(module, name, jnp.asarray(value, dtype))
    return module


def invalid(module: Any) -> Array:
    """Whether a number of a module, or of one that it holds, is NaN or out of range."""
    found = jnp.array(False)
    for name, limits in _ranges(module).items():
        if (value := getattr(module, name)) is not None:
            found |= ~checks.within(value, limits.low, limits.high, limits.ends)
    for part in jax.tree.leaves(module, is_leaf=lambda x: x is not module):
        if isinstance(part, eqx.Module):
            found |= invalid(part)
    return found
