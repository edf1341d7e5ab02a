"""Keeping data-parallel workers in step: their updates, skips and states."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.extend import core

# The collectives whose result is the same on every worker.
_COMBINING = (
    "all_gather",
    "all_gather_invariant",
    "pmax",
    "pmin",
    "psum",
    "psum_invariant",
)


def _differing(jaxpr: core.Jaxpr, inputs: list[bool], axis_name: str) -> list[bool]:
    """Says which results of a program may differ between workers."""
    own = {var for var, flag in zip(jaxpr.invars, inputs, strict=True) if flag}

    def flags(atoms: Any) -> list[bool]:
        return [isinstance(x, core.Var) and x in own for x in atoms]

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, flags(equation.invars)
        axes = equation.params.get("axis_name", equation.params.get("axes"))
        on_workers = axis_name in jax.tree.leaves(axes)
        inner = list(core.jaxprs_in_params(equation.params))
        found = [any(given) or on_workers] * len(equation.outvars)
        # The step makes all gradients NaN if one is, so `apply_if_finite` agrees.
        if name == "is_finite" or (on_workers and name in _COMBINING):
            found = [False] * len(found)
        elif name == "cond" and not given[0]:
            branches = (_differing(x, given[1:], axis_name) for x in inner)
            found = list(map(any, zip(*branches, strict=True)))
        elif len(inner) == 1 and len(inner[0].outvars) == len(found):
            if name == "scan" or len(inner[0].invars) != len(given):
                given = [any(given)] * len(inner[0].invars)
            if name in ("scan", "jit", "closed_call", "custom_jvp_call", "checkpoint"):
                found = _differing(inner[0], given, axis_name)
        own.update(x for x, flag in zip(equation.outvars, found, strict=True) if flag)
    return flags(jaxpr.outvars)


def check_agreement(optimizer: Any, params: Any, axis_name: str) -> None:
    """Refuses an optimizer whose update depends on the worker, by tracing it."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)

    def first_update(grads: Any, params: Any) -> Any:
        return optimizer.update(grads, optimizer.init(params), params)[0]

    refusal = ValueError(
        f"optimizer must combine the workers' gradients along {axis_name!r} for "
        f"every leaf, as optimizers.demo(..., axis_name={axis_name!r}) does, got "
        "one that would let their parameters drift apart."
    )
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            trace = jax.make_jaxpr(first_update, axis_env=[(axis_name, 2)])
            jaxpr = trace(shapes, shapes).jaxpr
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise refusal from error
    count = len(jax.tree.leaves(shapes))
    if any(_differing(jaxpr, [True] * count + [False] * count, axis_name)):
        raise refusal


def kept_unless(finite: Array, new: Any, old: Any) -> Any:
    """Returns `new`, or else `old` with the counts of `optax.apply_if_finite`."""

    def is_guard(node: Any) -> bool:
        return isinstance(node, optax.ApplyIfFiniteState)

    def choose(new: Any, old: Any) -> Any:
        if is_guard(new):
            inner = kept_unless(finite, new.inner_state, old.inner_state)
            return new._replace(inner_state=inner)
        return jnp.where(finite, new, old)

    return jax.tree.map(choose, new, old, is_leaf=is_guard)


def merged(leaf: Array, axis_name: str) -> Array:
    """Returns the workers' mean of floats, and the first worker's of anything else."""
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data = merged(jax.random.key_data(leaf), axis_name)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    each = lax.all_gather(leaf, axis_name)
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return each[0]
    # A mean of equal numbers may round, and constants must stay as they are.
    return jnp.where((each == each[0]).all(0), each[0], each.mean(0))


def regrouped(leaf: np.ndarray, count: int) -> np.ndarray:
    """Deals the workers' values, along the first axis, to `count` workers.

    With both sets of workers laid along one interval, a new one takes the mean of the
    old ones that it overlaps. That keeps the mean, and as much variety as can be kept.
    """
    if len(leaf) == count:
        return leaf
    first = np.broadcast_to(leaf[0], (count, *leaf.shape[1:]))
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        return first
    new, old = np.arange(count)[:, None] * len(leaf), np.arange(len(leaf)) * count
    overlap = np.minimum(new + len(leaf), old + count) - np.maximum(new, old)
    weights = np.maximum(overlap, 0) / len(leaf)
    equal = (leaf == leaf[0]).all(0)
    mixed = np.tensordot(weights, np.where(equal, 0, leaf.astype(float)), 1)
    return np.where(equal, first, mixed.astype(leaf.dtype))
