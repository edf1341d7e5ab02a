"""Checks of a user's arguments.

Each error names the argument, what was expected and what came. Shapes, types and
static settings are always checked. Values are checked only where they are concrete:
compiled code must not raise, so there the caller gives a status or NaN instead.
"""

import contextlib
import math
import numbers
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

# 256 GiB in float32, and a method that factors a matrix holds several of its size.
MOST_DENSE_ENTRIES = 2**36


def concrete(value: Any) -> np.ndarray | None:
    """Returns the value on the host, or None if it is traced or spans processes."""
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    return np.asarray(value)


def _as_array(name: str, value: Any, expected: str, *kinds: DTypeLike) -> Any:
    """Converts what is not an array yet, keeping concrete values concrete in `jit`."""
    array = value
    if not isinstance(value, jax.Array | np.ndarray):
        _refuse_sparse(name, value)
        # Under shard_map, tracers cannot be joined in the eager context.
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
        try:
            with contextlib.nullcontext() if traced else jax.ensure_compile_time_eval():
                has_dtype = hasattr(value, "__array__")
                array = np.asarray(value) if has_dtype else jnp.asarray(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(
                f"{name} must hold {expected}, got {_brief(value)}."
            ) from error
        if array.dtype == object and hasattr(value, "isna"):
            array = _from_pandas(name, value, expected)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        raise TypeError(f"{name} must hold {expected}, got dtype {array.dtype}.")
    if isinstance(array, np.ndarray):
        return _widened(name, array)
    return array


def _refuse_sparse(name: str, value: Any) -> None:
    if hasattr(value, "tocoo"):
        raise TypeError(
            f"{name} must hold dense arrays, got a SciPy sparse one: use toarray()."
        )


def _plain(array: np.ndarray) -> np.ndarray:
    """Returns the machine's byte order, as a compiled function misreads the other."""
    if array.dtype.isnative and type(array) is not np.matrix:
        return array
    return np.asarray(array, array.dtype.newbyteorder("="))


def _from_pandas(name: str, value: Any, expected: str) -> np.ndarray:
    """Reads a frame of mixed or nullable columns, with NaN for what is missing."""
    columns = []
    for label, column in value.items() if value.ndim == 2 else [(None, value)]:
        cells = column.to_numpy(object, na_value=np.nan).tolist()
        columns.append(np.array(cells))
        if columns[-1].dtype.kind not in "biuf":
            place = "" if label is None else f" in the column {label!r}"
            raise TypeError(f"{name} must hold {expected}, got {column.dtype}{place}.")
    return np.stack(columns, -1).reshape(value.shape)


def _widened(name: str, array: np.ndarray) -> np.ndarray:
    """Turns integers that JAX would silently wrap around into floats."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} must be a plain array, got a masked one: fill it.")
    array = _plain(array)
    target = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and target != array.dtype and array.size:
        limits = np.iinfo(target)
        if array.min() < limits.min or array.max() > limits.max:
            return array.astype(float)
    return array


def _brief(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        traced = "a traced" if isinstance(value, jax.core.Tracer) else "an"
        return f"{traced} array of shape {value.shape} and dtype {value.dtype}"
    text = repr(value)
    return text if len(text) <= 40 else f"a {type(value).__name__}"


def real_array(name: str, value: Any) -> Array:
    """Accepts arrays, nested lists and scalars of floats, integers or booleans."""
    if type(value) is int and abs(value) >= 2**31:
        value = float(value)
    return _as_array(name, value, "real numbers", jnp.floating, jnp.integer, jnp.bool_)


def integer_array(name: str, value: Any) -> Array:
    """Accepts arrays, nested lists and scalars of integers."""
    array = _as_array(name, value, "integers", jnp.integer)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must hold 32-bit integers, got larger ones.")
    return array


def boolean_array(name: str, value: Any) -> Array:
    """Accepts arrays, nested lists and scalars of booleans."""
    return _as_array(name, value, "booleans", jnp.bool_)


def float_dtype(*arrays: Array | None) -> np.dtype:
    """Returns the dtype to compute in: float32 or float64.

    Integers and Python scalars follow the float arrays, and so do other scalars, so
    that one `np.float64` setting does not double a whole computation.
    """
    floats = [
        x
        for x in arrays
        if x is not None
        and jnp.issubdtype(x.dtype, jnp.floating)
        and not getattr(x, "weak_type", False)
    ]
    deciding = [x for x in floats if x.ndim] or floats
    wide = not deciding or any(x.dtype.itemsize >= 8 for x in deciding)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32))


def floats(**named: Any) -> list[Array]:
    """Accepts real arrays by their names, and returns them in one float dtype."""
    arrays = [real_array(name, value) for name, value in named.items()]
    return [jnp.asarray(x, float_dtype(*arrays)) for x in arrays]


def parameters(name: str, tree: Any, dtype: DTypeLike | None = None) -> tuple[Any, Any]:
    """Accepts a pytree of unknowns, and returns it in two parts for `eqx.combine`.

    The first holds the unknowns, all in one float dtype. In an Equinox module these are
    the float arrays alone, and the second part keeps the rest, such as activations.
    """

    def is_module(node: Any) -> bool:
        return isinstance(node, eqx.Module)

    def unknowns(node: Any) -> Any:
        if is_module(node):
            return eqx.filter(node, eqx.is_inexact_array)
        return node

    def rest(node: Any) -> Any:
        if is_module(node):
            return eqx.filter(node, eqx.is_inexact_array, inverse=True)
        return None

    found, others = (
        jax.tree.map(fn, tree, is_leaf=is_module) for fn in (unknowns, rest)
    )
    found = jax.tree.map(lambda leaf: real_array(name, leaf), found)
    if not any(leaf.size for leaf in jax.tree.leaves(found)):
        raise ValueError(f"{name} must hold at least one number, got {_brief(tree)}.")
    dtype = float_dtype(*jax.tree.leaves(found)) if dtype is None else dtype
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), found), others


def same_shapes(name: str, tree: Any, like_name: str, like: Any) -> None:
    """Accepts a pytree of arrays with the structure and the shapes of another."""
    found, wanted = ([x.shape for x in jax.tree.leaves(t)] for t in (tree, like))
    if found == wanted and jax.tree.structure(tree) != jax.tree.structure(like):
        found, wanted = jax.tree.structure(tree), jax.tree.structure(like)
    if found != wanted:
        raise ValueError(f"{name} must match {like_name}, {wanted}, got {found}.")


def objective(name: str, value: Any) -> Array:
    """Accepts what a user's objective returned."""
    return shaped(f"the result of {name}", value)


def shape(
    name: str,
    array: Array | np.ndarray | jax.ShapeDtypeStruct,
    *expected: Any,
    because: str = "",
) -> None:
    """Checks a shape against sizes, names of free axes and a leading `...`."""
    batched = bool(expected) and expected[0] is ...
    sizes = expected[batched:]
    found = array.shape[max(array.ndim - len(sizes), 0) :] if batched else array.shape
    if len(found) != len(sizes) or any(
        not isinstance(want, str) and want != got
        for want, got in zip(sizes, found, strict=True)
    ):
        listed = ", ".join("..." if x is ... else str(x) for x in expected)
        comma = "," if len(expected) == 1 else ""
        wanted = f"have shape ({listed}{comma})" if expected else "be a scalar"
        reason = f" {because}" if because else ""
        raise ValueError(f"{name} must {wanted}{reason}, got shape {array.shape}.")


def shaped(name: str, value: Any, *expected: Any, because: str = "") -> Array:
    """Accepts a `real_array` of a `shape`."""
    array = real_array(name, value)
    shape(name, array, *expected, because=because)
    return array


def dense_size(name: str, rows: int, columns: int, instead: str) -> None:
    """Refuses a dense matrix that is too large to work with, and names the way out."""
    if rows * columns > MOST_DENSE_ENTRIES:
        raise ValueError(
            f"{name} needs a dense matrix of {rows:,} x {columns:,}, and the limit is "
            f"{MOST_DENSE_ENTRIES:,} entries. {instead}"
        )


def positive_array(name: str, value: Any) -> Array:
    """Accepts a `real_array` whose entries, if concrete, are positive and finite."""
    array = real_array(name, value)
    known = concrete(array)
    if known is not None and not ((known > 0) & (known < np.inf)).all():
        raise ValueError(f"{name} must be positive and finite, got {known}.")
    return array


def broadcast_batch(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the broadcast of the arguments' batch shapes."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"{shape} of {name}" for name, shape in shapes.items())
        raise ValueError(f"The batch axes must broadcast, got {listed}.") from None


def within(x: Any, low: float, high: float, ends: str) -> Any:
    """Whether x is in an interval, whose ends are such as "[)"."""
    above = x >= low if ends[0] == "[" else x > low
    return above & (x <= high if ends[1] == "]" else x < high)


def in_range(
    name: str, value: Any, low: float = 0, high: float = math.inf, ends: str = "[)"
) -> None:
    """Refuses a Python or NumPy number outside an interval, which NaN always is.

    Arrays pass, so that eager and compiled calls treat them alike.
    """
    if not isinstance(value, numbers.Real | np.floating):
        return
    if not within(float(value), low, high, ends):
        raise ValueError(
            f"{name} must be in {ends[0]}{low}, {high}{ends[1]}, got {value}."
        )


def scalar(
    name: str, value: Any, low: float = 0, high: float = math.inf, ends: str = "[)"
) -> Array:
    """Accepts a real setting, which may be traced; see `in_range` for its range."""
    array = shaped(name, value)
    in_range(name, value, low, high, ends)
    return array


def scalar_or_schedule(name: str, value: Any) -> None:
    """Accepts an optax schedule, or a scalar that is not negative."""
    if not callable(value):
        scalar(name, value)


def count(name: str, value: Any, least: int = 0) -> int:
    """Accepts a static integer, and returns it as a Python one."""
    known = concrete(value) if hasattr(value, "dtype") else value
    if isinstance(known, np.ndarray) and known.ndim == 0:
        known = known.item()
    if not isinstance(known, int) or isinstance(known, bool):
        raise TypeError(f"{name} must be a static integer, got {_brief(value)}.")
    if known < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return known


def flag(name: str, value: Any) -> bool:
    """Accepts a static boolean."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {_brief(value)}.")
    return bool(value)


def choice(name: str, value: Any, options: tuple[str, ...]) -> None:
    """Accepts one of some strings."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {options}, got {_brief(value)}.")


def function(name: str, value: Any) -> None:
    """Accepts a callable."""
    if not callable(value):
        raise TypeError(f"{name} must be callable, got {_brief(value)}.")


def optional_function(name: str, value: Any) -> Any:
    """Accepts a callable or None, and returns it."""
    if value is not None:
        function(name, value)
    return value


def instance(name: str, value: Any, kind: Any, expected: str) -> None:
    """Accepts an instance of `kind`, which `expected` puts into words."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {expected}, got {_brief(value)}.")


def data(name: str, tree: Any) -> Any:
    """Returns a user's pytree with its data frames and NumPy arrays fit for `jit`."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return _plain(leaf)
        if isinstance(leaf, jax.Array):
            return leaf
        _refuse_sparse(name, leaf)
        return real_array(name, leaf) if hasattr(leaf, "to_numpy") else leaf

    return jax.tree.map(convert, tree)


def same_order(**labelled: Any) -> None:
    """Refuses data frames that have the same columns in different orders.

    Arrays are matched by position. For a series, the index counts as the columns.
    """
    orders = {}
    for name, value in labelled.items():
        if hasattr(value, "columns") or hasattr(value, "isna"):
            labels = list(getattr(value, "columns", getattr(value, "index", ())))
            first, order = orders.setdefault(frozenset(labels), (name, labels))
            if labels != order:
                raise ValueError(
                    f"{name} must have its labels in the order of {first}'s, "
                    f"{order[:5]}, got {labels[:5]}."
                )


def arguments(args: Any) -> tuple[Any, ...]:
    """Returns `args` with Python floats as arrays, so new ones cause no new trace."""
    instance("args", args, tuple, "a tuple")
    args = data("args", args)
    return jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, args)


def key(value: Any) -> Array:
    """Accepts one random key, typed or raw, and returns it typed."""
    if isinstance(value, jax.Array | np.ndarray):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            if value.ndim == 0:
                return jnp.asarray(value)
        elif value.dtype == jnp.uint32 and value.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(value))
    raise TypeError(
        f"key must be one random key, such as jax.random.key(0), got {_brief(value)}."
    )


def tolerances(rtol: Any, atol: Any, dtype: DTypeLike) -> tuple[Array, Array]:
    """Returns `rtol` and `atol` as arrays, with None replaced by the default.

    The default is purely relative, so that scaling the objective changes nothing, and
    is the square root of the dtype's precision, which float32 can reach.
    """
    if rtol is None:
        rtol = math.sqrt(jnp.finfo(dtype).eps)
    rtol, atol = scalar("rtol", rtol), scalar("atol", 0.0 if atol is None else atol)
    return jnp.asarray(rtol, dtype), jnp.asarray(atol, dtype)


def optimizer(name: str, value: Any) -> None:
    """Accepts an optax optimizer, also one in `optax.MultiSteps`."""
    import optax

    kinds = optax.GradientTransformation, optax.MultiSteps
    instance(name, value, kinds, "an optax optimizer")


def linear_solver(value: Any) -> None:
    """Accepts None or a lineax solver, and imports lineax only for the second."""
    if value is not None:
        import lineax as lx

        instance("linear_solver", value, lx.AbstractLinearSolver, "a lineax solver")


def mesh(name: str, devices: Any, axis_name: str) -> Mesh | None:
    """Returns a mesh with one axis over a user's devices, or None for None."""
    if devices is None:
        return None
    expected = "a list of different devices, such as jax.devices()"
    instance(name, devices, Sequence | np.ndarray, expected)
    listed = list(devices.flat if isinstance(devices, np.ndarray) else devices)
    known = all(isinstance(device, jax.Device) for device in listed)
    if not (listed and known and len(set(listed)) == len(listed)):
        raise ValueError(f"{name} must be {expected}, got {listed}.")
    return Mesh(np.array(listed), (axis_name,))
