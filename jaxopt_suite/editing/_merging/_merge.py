"""Merges of models that have one structure, and the matching of their hidden units."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, jit, only_if, reduce_together, while_loop
from jaxopt_suite._numerics import assignment, least_level, matmul

Axes = tuple[tuple[str | None, ...], ...]


def is_weight(leaf: Any) -> bool:
    """Whether a leaf is merged. Equinox's own test misses NumPy's bfloat16."""
    return eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _kind(leaf: Any) -> str:
    if is_weight(leaf):
        return f"floats of shape {leaf.shape}"
    if callable(leaf):  # by name, as two models' lambdas are never one object
        return f"the function {getattr(leaf, '__name__', type(leaf).__name__)}"
    return f"other data of shape {getattr(leaf, 'shape', ())}"


def _static_difference(like: Any, found: Any, path: tuple = ()) -> str:
    """Describes the first node that differs in more than its leaves."""

    def one_level(node: Any) -> tuple[list, Any]:
        return jax.tree.flatten_with_path(node, lambda x: x is not node)

    (children, wanted), (others, got) = one_level(like), one_level(found)
    if wanted == got:
        for (keys, a), (_, b) in zip(children, others, strict=True):
            if jax.tree.structure(a) != jax.tree.structure(b):
                return _static_difference(a, b, (*path, *keys))
    where = jax.tree_util.keystr(path)
    if type(like) is not type(found):
        wanted, got = type(like).__name__, type(found).__name__
    elif dataclasses.is_dataclass(like):
        for field in dataclasses.fields(like):
            a, b = getattr(like, field.name), getattr(found, field.name)
            if field.metadata.get("static") and a != b:
                return f"{where}.{field.name}: expected {a!r}, got {b!r}"
    return f"{where or '(root)'}: expected {wanted}, got {got}"


def same_structure(**models: Any) -> None:
    """Accepts pytrees like the first, and else names the leaf that differs."""

    def described(tree: Any) -> dict[str, str]:
        pairs = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(path): _kind(leaf) for path, leaf in pairs}

    (first, like), *others = models.items()
    if not any(map(is_weight, jax.tree.leaves(like))):
        raise TypeError(f"{first} must hold arrays of floats, got {like!r:.60}.")
    wanted = described(like)
    for name, model in others:
        found = described(model)
        for path in itertools.chain(wanted, found):
            if wanted.get(path) != found.get(path):
                raise ValueError(
                    f"{name} must match {first} at the leaf {path or '(root)'}: "
                    f"expected {wanted.get(path, 'none')}, "
                    f"got {found.get(path, 'none')}."
                )
        if jax.tree.structure(model) != jax.tree.structure(like):
            raise ValueError(
                f"{name} must have the classes and static fields of {first} at "
                f"{_static_difference(like, model)}."
            )


def _named(models: Any) -> dict[str, Any]:
    if not isinstance(models, list | tuple) or not models:
        raise TypeError(f"models must be a list of models, got {models!r:.60}.")
    return {f"models[{i}]": model for i, model in enumerate(models)}


def _weights(model: Any) -> list[Array]:
    return list(filter(is_weight, jax.tree.leaves(model)))


def _merged(rule: Callable[..., Any], models: dict[str, Any], *settings: Any) -> Any:
    """Applies a rule to each model's list of weights, in float32 at least."""
    same_structure(**models)
    leaves, structure = jax.tree.flatten(next(iter(models.values())))
    weights = [_weights(x) for x in models.values()]
    found = iter(_apply(rule, weights, settings))
    return structure.unflatten(next(found) if is_weight(x) else x for x in leaves)


@functools.partial(jax.jit, static_argnums=0)
def _apply(rule: Callable[..., Any], models: list, settings: tuple) -> list[Array]:
    wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, "f4")), models)
    shared = jax.tree.map(
        lambda x, *rest: functools.reduce(
            jnp.logical_and, (x == y for y in rest), True
        ),
        *wide,
    )

    def finite(x: Array, same: Array) -> Array:  # such as an attention mask's -inf
        return jnp.where(same & jnp.isinf(x), 0, x)

    def restored(x: Array, first: Array, same: Array) -> Array:
        # The first's exact value, with the derivative of the rule and its NaN.
        exact = lax.stop_gradient(first) - (lax.stop_gradient(x) - x)
        return jnp.where(same, exact, x).astype(first.dtype)

    found = rule([jax.tree.map(finite, x, shared) for x in wide], *settings)
    return jax.tree.map(restored, found, models[0], shared)


def _weighted(models: list, weights: Array) -> list[Array]:
    weights = jnp.where((weights >= 0).all(), weights / weights.sum(), jnp.nan)
    return jax.tree.map(
        lambda *leaves: sum(w * x for w, x in zip(weights, leaves, strict=True)),
        *models,
    )


def _between(models: list, alpha: Array) -> list[Array]:
    return [(1 - alpha) * a + alpha * b for a, b in zip(*models, strict=True)]


def _arithmetic(models: list, scales: Array) -> list[Array]:
    return [
        base + sum(s * (x - base) for s, x in zip(scales, tuned, strict=True))
        for base, *tuned in zip(*models, strict=True)
    ]


def _least_kept(x: Array, base: Array, density: Array, stacked: bool) -> Array:
    """Returns the least size of a change that is kept in a tensor, or in each layer."""
    axes = tuple(range(stacked, x.ndim))
    shape = tuple(1 if i in axes else n for i, n in enumerate(x.shape))
    count = jnp.ceil(density * float(x.size // max(math.prod(shape), 1)) * (1 - 1e-6))
    zeros = jnp.zeros(shape, jnp.float32)

    def search() -> Array:
        dtype = jnp.promote_types(base.dtype, jnp.float32)
        sizes = abs(x.astype(dtype) - base.astype(dtype)).astype(jnp.float32)
        return least_level(
            lambda y: (sizes > y).sum(axes, keepdims=True) >= count, zeros
        )

    # The branch skips an untouched tensor, and frees the sizes after the search.
    changed, _ = reduce_together((jnp.logical_or,) * 2, [x != base] * 2)
    return only_if(changed & (density < 1), search, zeros)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _thresholds(
    base: list,
    models: list,
    densities: Array,
    stacked: tuple[bool, ...],
    tensors: tuple[tuple[int, ...], ...],
) -> list[list[Array]]:
    base, models, densities = lax.stop_gradient((base, models, densities))

    @functools.cache
    def levels(parts: tuple[int, ...]) -> list[Array]:
        b, *tuned = (
            jnp.concatenate([x[i] for i in parts], -1) if parts[1:] else x[parts[0]]
            for x in (base, *models)
        )
        pairs = zip(tuned, densities, strict=True)
        return [_least_kept(x, b, d, stacked[parts[0]]) for x, d in pairs]

    return list(map(levels, tensors))


def _ties(models: list, scales: Array, thresholds: list[list[Array]]) -> list[Array]:
    merged = []
    for levels, b, *tuned in zip(thresholds, *models, strict=True):
        tasks = [
            scale * jnp.where(abs(x - b).astype("f4") < least, 0, x - b)
            for x, least, scale in zip(tuned, levels, scales, strict=True)
        ]
        sign = jnp.sign(sum(tasks))
        agree = [jnp.sign(x) * sign > 0 for x in tasks]
        total = sum(x * a for x, a in zip(tasks, agree, strict=True))
        votes = jnp.maximum(sum(a.astype(b.dtype) for a in agree), 1)
        merged.append(jnp.where(jnp.isnan(sign), sign, b + total / votes))
    return merged


def _for_each(name: str, value: Any, count: int, *interval: Any) -> Array:
    """Accepts one number, or one for each model."""
    array = checks.real_array(name, value)
    if array.ndim:
        checks.shape(name, array, count, because="like models")
    for number in value if isinstance(value, list | tuple) else [value]:
        checks.in_range(name, number, *interval)
    return jnp.broadcast_to(array, count)


def interpolate(a: Any, b: Any, alpha: ArrayLike = 0.5) -> Any:
    """Returns `(1 - alpha) a + alpha b`.

    Like every merge, it changes arrays of floats alone, sums in float32 at least, and
    takes the dtypes (as JAX sees them) and all other leaves from the first model. An
    entry on which all models agree keeps its value exactly.

    Args:
        a: A pytree or an Equinox model.
        b: Another of the same structure.
        alpha: The fraction of `b`. Outside 0 to 1 it extrapolates.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> editing.interpolate({"w": jnp.zeros(1)}, {"w": jnp.ones(1)}, 0.25)
        {'w': Array([0.25], dtype=float32)}
    """
    alpha = checks.scalar("alpha", alpha, -jnp.inf, ends="()")
    return _merged(_between, {"a": a, "b": b}, alpha)


def average(models: Sequence[Any], weights: ArrayLike | None = None) -> Any:
    """Returns the weighted mean of some models.

    Args:
        models: A list of pytrees or Equinox models of one structure.
        weights: One for each, divided by their sum. A negative one gives NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> editing.average([jnp.zeros(1), jnp.ones(1)], [1, 3])
        Array([0.75], dtype=float32)
    """
    named = _named(models)
    weights = checks.shaped(
        "weights",
        [1] * len(named) if weights is None else weights,
        len(named),
        because="like models",
    )
    dtype = checks.float_dtype(*_weights(models[0]))
    return _merged(_weighted, named, jnp.asarray(weights, dtype))


def task_arithmetic(base: Any, models: Sequence[Any], scale: ArrayLike = 1.0) -> Any:
    """Returns `base + sum(scale (model - base))`.

    From "Editing Models with Task Arithmetic" (ICLR 2023).

    Args:
        base: The pytree or Equinox model that the others were tuned from.
        models: A list of the tuned ones.
        scale: One number, or one for each model. A negative one removes a task.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> editing.task_arithmetic(jnp.zeros(2), list(jnp.eye(2)), [1.0, -0.5])
        Array([ 1. , -0.5], dtype=float32)
    """
    named = _named(models)
    scales = _for_each("scale", scale, len(named), -jnp.inf, jnp.inf, "()")
    return _merged(_arithmetic, {"base": base} | named, scales)


def ties_merge(
    base: Any,
    models: Sequence[Any],
    scale: ArrayLike = 1.0,
    *,
    density: ArrayLike = 0.2,
    stacked: Sequence[str] | None = None,
) -> Any:
    """Merges the large changes that agree in sign.

    Of each `model - base` it keeps the largest entries of each tensor, and their
    equals, times the model's `scale`. Each weight takes the sign of the sum of what is
    kept, and moves by the mean of the entries with that sign. From "TIES-Merging:
    Resolving Interference When Merging Models" (NeurIPS 2023).

    Args:
        base: The pytree or Equinox model that the others were tuned from.
        models: A list of the tuned ones.
        scale: One number, or one for each model.
        density: The fraction of a tensor's entries to keep, above 0 and up to 1. One
            number, or one for each model.
        stacked: The paths, such as "blocks", of the subtrees whose leaves hold a tensor
            for each layer along their first axis. A `LanguageModel` knows its own.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> models = [jnp.array([3.0, 0.1]), jnp.array([-2.0, 0.2])]
        >>> editing.ties_merge(jnp.zeros(2), models, density=0.5)
        Array([3., 0.], dtype=float32)
    """
    named = {"base": base} | _named(models)
    same_structure(**named)
    scales = _for_each("scale", scale, len(models), -jnp.inf, jnp.inf, "()")
    densities = _for_each("density", density, len(models), 0, 1, "(]")
    first, *tuned = map(_weights, named.values())
    thresholds = _thresholds(
        first, tuned, densities, _stacks(base, stacked), _tensors(base)
    )
    scales = jnp.where(checks.within(densities, 0, 1, "(]"), scales, jnp.nan)
    return _merged(_ties, named, scales, thresholds)


def _paths(model: Any) -> list[str]:
    return [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, leaf in jax.tree.leaves_with_path(model)
        if is_weight(leaf)
    ]


def _tensors(model: Any) -> tuple[tuple[int, ...], ...]:
    """Gives for each weight the indices of all that form one stored tensor with it."""
    paths, fused_fn = _paths(model), getattr(type(model), "fused_leaves", None)
    groups = [
        tuple(paths.index(x) for x in group if x in paths)
        for group in (fused_fn(model) if fused_fn else ())
    ]
    found = {i: group for group in groups for i in group}
    return tuple(found.get(i, (i,)) for i in range(len(paths)))


def _stacks(model: Any, stacked: Any) -> tuple[bool, ...]:
    """Says of each weight whether its first axis counts layers."""
    stacked = getattr(type(model), "stacked", ()) if stacked is None else stacked
    checks.instance("stacked", stacked, list | tuple, "a list of paths")
    paths = [f"{path}." for path in _paths(model)]
    starts = tuple(f"{name}." for name in stacked)
    for start in starts:
        if not any(path.startswith(start) for path in paths):
            raise ValueError(f"stacked must name subtrees, got {start[:-1]!r}.")
    return tuple(path.startswith(starts) for path in paths)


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


class _Sweep(NamedTuple):
    orders: dict[str, Array]
    changed: Array


@functools.partial(jit, static_argnums=(2, 3))
def _match(
    wanted: list[Array],
    leaves: list[Array],
    axes: Axes,
    sizes: tuple[tuple[str, int], ...],
    max_steps: int,
) -> list[Array]:
    def reordered(x: Array, names: tuple, orders: dict[str, Array]) -> Array:
        for axis, name in enumerate(names):
            x = jnp.take(x, orders[name], axis) if name in orders else x
        return x

    def sweep(last: _Sweep) -> _Sweep:
        orders, changed = dict(last.orders), jnp.array(False)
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
        return _Sweep(orders, changed)

    orders = {name: jnp.arange(size, dtype=jnp.int32) for name, size in sizes}
    start = _Sweep(orders, jnp.array(True))
    orders, _ = while_loop(lambda x: x.changed, sweep, start, max_steps=max_steps)
    return [reordered(x, names, orders) for x, names in zip(leaves, axes, strict=True)]
