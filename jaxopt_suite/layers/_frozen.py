"""Fixed data inside a module, stored as integers so that no optimizer touches it.

`stop_gradient` is not enough: weight decay shrinks every float leaf.
"""

from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._core import checks, refuse_derivative


class _Bits(eqx.Module):
    words: Array  # uint32; a float64 takes two, along a last axis
    wide: bool = eqx.field(static=True)


_NO_DERIVATIVE = (
    "What a layer is built from is fixed, and has no derivative. Pass the fields "
    "to differentiate at the call, as in layer(raw, {0: {'b': b}})."
)


def _freeze_leaf(leaf: Any) -> Any:
    known = checks.concrete(leaf)
    if known is None:
        if not eqx.is_inexact_array(leaf):
            return leaf
        words = lax.bitcast_convert_type(
            refuse_derivative(leaf, _NO_DERIVATIVE), jnp.uint32
        )
        return _Bits(words, leaf.dtype.itemsize == 8)
    with jax.ensure_compile_time_eval():
        if known.dtype.kind != "f":
            return jnp.asarray(known)
        known = known.astype(jax.dtypes.canonicalize_dtype(known.dtype), order="C")
        wide = known.dtype.itemsize == 8
        words = known.reshape(-1).view(np.uint32).reshape(known.shape + (2,) * wide)
        return _Bits(jnp.asarray(words), wide)


def _thaw_leaf(leaf: Any) -> Any:
    if not isinstance(leaf, _Bits):
        return leaf
    if leaf.wide and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise TypeError(
            "This layer was built with float64 on, and it is off now. Turn it on, or "
            "build the layer again."
        )
    # The barrier keeps XLA from folding a layer that a function closes over, which
    # takes it seconds on large matrices.
    words = lax.optimization_barrier(leaf.words)
    return lax.bitcast_convert_type(words, jnp.float64 if leaf.wide else jnp.float32)


def freeze(tree: Any) -> Any:
    """Returns a pytree of float32 and float64 arrays with no float leaf left."""
    return jax.tree.map(_freeze_leaf, tree)


def thaw(tree: Any) -> Any:
    """Undoes `freeze`, bit for bit."""
    return jax.tree.map(_thaw_leaf, tree, is_leaf=lambda x: isinstance(x, _Bits))


def as_constants(tree: Any, argument: Any) -> Any:
    """Prepares a frozen tree that a traced function closes over, for `thaw`.

    Joining the words of float64 takes a pass over each matrix. On a CPU it is a view,
    which this takes once, and not at each call of the compiled function.
    """

    def view(leaf: Any) -> Any:
        wide = isinstance(leaf, _Bits) and leaf.wide
        words: Any = checks.concrete(leaf.words) if wide else None
        return leaf if words is None else _Bits(words.view(np.float64)[..., 0], True)

    if not isinstance(argument, jax.core.Tracer) or jax.default_backend() != "cpu":
        return tree
    return jax.tree.map(view, tree, is_leaf=lambda x: isinstance(x, _Bits))
