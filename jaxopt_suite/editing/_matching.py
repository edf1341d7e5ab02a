"""Reorders a network's hidden units to match another's."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import checks, while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import assignment, matmul
from jaxopt_suite.editing._merge import same_structure

Axes = tuple[tuple[str | None, ...], ...]


def _mlp_axes(model: Any) -> dict[str, tuple[str | None, ...]]:
    if not isinstance(model, eqx.nn.MLP):
        raise TypeError(
            f"axes must be given for anything but an eqx.nn.MLP, got {type(model)}."
        )
    names, axes = [None, *map(str, range(model.depth)), None], {}
    for i, layer in enumerate(model.layers):
        axes[f"layers.{i}.weight"] = names[i + 1], names[i]
        if layer.bias is not None:
            axes[f"layers.{i}.bias"] = (names[i + 1],)
    if any(map(eqx.is_array, jax.tree.leaves(model.activation))):
        raise TypeError("axes must be given, got an MLP whose activation has weights.")
    return axes


def match_weights(
    reference: Any,
    model: Any,
    axes: Mapping[str, Sequence[str | None]] | None = None,
    *,
    max_steps: int = 20,
) -> Any:
    """Returns `model` with its hidden units in the order nearest to `reference`.

    The result computes the same function, and can be merged with `reference`. For each
    set of units in turn it solves an assignment problem on the inner products of their
    weights, until a sweep changes nothing: a local optimum. From "Git Re-Basin: Merging
    Models modulo Permutation Symmetries" (ICLR 2023).

    Args:
        reference: A pytree or an Equinox model.
        model: Another of the same structure.
        axes: For each leaf that touches hidden units, by its path with dots, a name or
            None for each axis. Axes of one name are reordered together, so name all
            that a set of units touches, a norm's scale and bias too: with one left out,
            the function changes. Not needed for an `eqx.nn.MLP`.
        max_steps: The most sweeps.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> a = {"in": jnp.array([1.0, 5.0]), "out": jnp.array([0.0, 1.0])}
        >>> b = {"in": jnp.array([4.0, 2.0]), "out": jnp.array([1.0, 0.0])}
        >>> editing.match_weights(a, b, {"in": ["hidden"], "out": ["hidden"]})["in"]
        Array([2., 4.], dtype=float32)
    """
    same_structure(reference=reference, model=model)
    if axes is not None and not axes:
        raise ValueError(f"axes must name some units, got {axes!r}.")
    axes = _mlp_axes(model) if axes is None else axes
    checks.instance("axes", axes, Mapping, "a dictionary")
    pairs, structure = jax.tree.flatten_with_path(model)
    leaves = {jax.tree_util.keystr(p, simple=True, separator="."): x for p, x in pairs}
    wanted = dict(zip(leaves, jax.tree.leaves(reference), strict=True))
    sizes: dict[str, int] = {}
    for path, names in axes.items():
        checks.choice("each key of axes", path, tuple(leaves))
        shape, used = jnp.shape(leaves[path]), [x for x in names if x is not None]
        if len(names) != len(shape) or len(set(used)) < len(used):
            raise ValueError(
                f"axes must give {path} {len(shape)} different names or None, "
                f"got {names}."
            )
        for name, size in zip(names, shape, strict=True):
            if name is not None and sizes.setdefault(name, size) != size:
                raise ValueError(
                    f"In axes, {name} must have {sizes[name]} units, got {size} in "
                    f"{path}."
                )
    found = _match(
        [wanted[path] for path in axes],
        [leaves[path] for path in axes],
        tuple(map(tuple, axes.values())),
        tuple(sizes.items()),
        checks.count("max_steps", max_steps, 1),
    )
    return structure.unflatten((leaves | dict(zip(axes, found, strict=True))).values())


@functools.partial(jax.jit, static_argnums=(2, 3))
def _match(
    wanted: list[Array], leaves: list[Array], axes: Axes, sizes: tuple, max_steps: int
) -> list[Array]:
    def reordered(x: Array, names: tuple, orders: dict[str, Array]) -> Array:
        for axis, name in enumerate(names):
            x = jnp.take(x, orders[name], axis) if name in orders else x
        return x

    def sweep(carry: tuple) -> tuple:
        orders, _ = carry
        orders, changed = dict(orders), jnp.array(False)
        for name, size in sizes:
            others = {k: v for k, v in orders.items() if k != name}
            products = jnp.zeros((size, size), jnp.float32)
            for a, b, names in zip(
                *lax.stop_gradient((wanted, leaves)), axes, strict=True
            ):
                if name in names:
                    a, b = (
                        jnp.moveaxis(x, names.index(name), 0)
                        .reshape(size, -1)
                        .astype("f4")
                        for x in (a, reordered(b, names, others))
                    )
                    products += matmul(a, b.T)
            order = assignment(-products).astype(jnp.int32)
            changed |= (order != orders[name]).any()
            orders[name] = order
        return vary_like((orders, changed), wanted, leaves)

    orders = {name: jnp.arange(size, dtype=jnp.int32) for name, size in sizes}
    start = orders, jnp.array(True)
    orders, _ = while_loop(lambda carry: carry[1], sweep, start, max_steps=max_steps)
    return [reordered(x, names, orders) for x, names in zip(leaves, axes, strict=True)]
