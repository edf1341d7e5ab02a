"""`jit` for the package's entry points, which lets XLA place their work on a mesh.

With Explicit mesh axes an array's sharding is part of its type, and every gather,
reshape and loop would have to state its own. So inside these functions the axes are
Auto. A result is sharded like the argument whose leading axes it shares.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxopt_suite._kernels import mesh_of

Function = TypeVar("Function", bound=Callable[..., Any])
_FUNCTIONS = types.FunctionType, types.MethodType, functools.partial, jax.stages.Wrapped


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array)


def _moved(tree: Any, mesh: Any, spec_fn: Callable[[Any], Any] = lambda _: ()) -> Any:
    def move(x: Any) -> Any:
        sharding = NamedSharding(mesh, PartitionSpec(*spec_fn(x)))
        return jax.sharding.reshard(x, sharding)

    return jax.tree.map(lambda x: move(x) if _is_array(x) else x, tree)


@dataclasses.dataclass(frozen=True)
class _UsersFunction:
    """One that may close over arrays of the Explicit mesh, or name that mesh's axes.

    JAX refuses both under Auto axes, and the function then runs under the user's own.
    """

    fn: Callable[..., Any]
    mesh: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inner = jax.sharding.get_abstract_mesh()
        try:
            return self.fn(*args, **kwargs)
        except Exception:
            if inner.manual_axes:
                raise
        with jax.sharding.use_abstract_mesh(self.mesh):
            args, kwargs = _moved((args, kwargs), self.mesh)
            found = self.fn(*args, **kwargs)
        return _moved(found, inner)


def _with_auto_axes(fn: Function) -> Function:
    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        arrays = list(filter(_is_array, jax.tree.leaves((args, kwargs))))
        mesh = mesh_of(arrays)
        if not mesh.explicit_axes:
            return fn(*args, **kwargs)
        layouts = []  # of each sharded argument, up to its last divided axis
        for x in arrays:
            spec = tuple(jax.typeof(x).sharding.spec)
            if rank := max((k + 1 for k, name in enumerate(spec) if name), default=0):
                layouts.append((x.shape[:rank], spec[:rank]))

        def spec_of(x: Any) -> Any:
            return next((s for shape, s in layouts if x.shape[: len(s)] == shape), ())

        args, kwargs = jax.tree.map(
            lambda x: _UsersFunction(x, mesh) if isinstance(x, _FUNCTIONS) else x,
            (args, kwargs),
        )
        with jax.sharding.use_abstract_mesh(mesh):  # so that every gradient is of it
            own = _moved((args, kwargs), mesh, lambda x: jax.typeof(x).sharding.spec)
        auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        with jax.sharding.use_abstract_mesh(auto):
            args, kwargs = _moved(own, auto)
            found = fn(*args, **kwargs)
        with jax.sharding.use_abstract_mesh(mesh):
            found = _moved(found, mesh, spec_of)
        return jax.tree.map(lambda x: x.fn if type(x) is _UsersFunction else x, found)

    return wrapped  # pyright: ignore[reportReturnType]


def _compiled(fn: Function, jit_fn: Callable[[Any], Any]) -> Function:
    """Under `jax.set_mesh` the axes change outside the `jit`.

    Else an eager reverse pass would be one program with arguments of both meshes. The
    mesh of the arguments alone is looked for inside, where that costs a call nothing.
    """
    jitted = jit_fn(_with_auto_axes(fn))
    on_mesh = _with_auto_axes(jitted)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        return (on_mesh if explicit else jitted)(*args, **kwargs)

    return call  # pyright: ignore[reportReturnType]


def jit(fn: Function, **options: Any) -> Function:
    """As `jax.jit`."""
    return _compiled(fn, functools.partial(jax.jit, **options))


def filter_jit(fn: Function) -> Function:
    """As `eqx.filter_jit`."""
    return _compiled(fn, eqx.filter_jit)
