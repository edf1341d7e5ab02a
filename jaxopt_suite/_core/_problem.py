"""The data of a solve. Unknowns come as a pytree, and a method sees one vector."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxopt_suite._core import _checks as checks
from jaxopt_suite._core._autodiff import per_device
from jaxopt_suite._core._solution import Solution
from jaxopt_suite._kernels import vary_like


class Problem(eqx.Module):
    """A problem that has no start of the user's. Subclasses add the data as fields."""

    @property
    def dtype(self) -> np.dtype:
        """The dtype to compute in."""
        return checks.float_dtype(*filter(eqx.is_array, jax.tree.leaves(self)))

    def start(self, init: Solution | None) -> tuple[Self, Any]:
        """Returns the problem and the first point, ready for a method."""
        return self, None

    def whole(self, x: Any) -> Any:
        """Returns the user's form of a point."""
        return x

    def run(self, loop_fn: Callable[..., Any], method: Any, init: Any) -> Any:
        """Calls the loop. A problem that is spread over devices calls it on each."""
        return loop_fn(method, self, init)


class Objective(Problem):
    """`f(x0, *args)` and its start, as a function of a vector.

    Attributes:
        f: The user's function.
        args: Its other arguments.
        unknowns: The float arrays of x0, in one dtype.
        rest: What else an Equinox model holds, such as its activations.
    """

    f: Callable[..., Any]
    args: tuple[Any, ...]
    unknowns: Any
    rest: Any

    def __init__(
        self, f: Callable[..., Any], x0: Any, args: Any = (), name: str = "x0"
    ) -> None:
        checks.function("f", f)
        self.f, self.args = f, checks.arguments(args)
        self.unknowns, self.rest = checks.parameters(name, x0)

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves(self.unknowns)[0].dtype

    @property
    def size(self) -> int:
        """The number of unknowns."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.unknowns))

    @property
    def x0(self) -> Array:
        """The user's own start, also in a run that goes on from `init`."""
        return flatten("x0", self.unknowns)[0]

    def data_size(self) -> int:
        """Returns how many numbers f reads beside x, which tells what a call costs."""
        return sum(
            jnp.size(x) for x in jax.make_jaxpr(lambda x: self(x))(self.x0).consts
        )

    def vector(self, name: str, point: Any) -> Array:
        """Accepts a point in the user's form, and returns it as a vector."""
        unknowns = checks.parameters(name, point, self.dtype)[0]
        checks.same_shapes(name, unknowns, "x0", self.unknowns)
        return vary_like(flatten(name, unknowns)[0], self.unknowns)

    def as_tree(self, x: Array) -> Any:
        """Returns a vector in the shapes of the unknowns."""
        return flatten("x0", self.unknowns)[1](x)

    def whole(self, x: Array) -> Any:
        return eqx.combine(self.as_tree(x), self.rest)

    def call(self, fn: Callable[..., Any], x: Any) -> Any:
        """Calls one of the user's functions at a vector."""
        return fn(self.whole(x), *self.args)

    def scalar(self, name: str, fn: Callable[..., Any], x: Any) -> Array:
        """Calls one that must return a number."""
        return jnp.asarray(checks.objective(name, self.call(fn, x)), self.dtype)

    def __call__(self, x: Any) -> Array:
        return self.scalar("f", self.f, x)

    def start(self, init: Solution | None) -> tuple[Self, Array]:
        unknowns = vary_like(self.unknowns, per_device(self, self.x0))
        problem = eqx.tree_at(lambda problem: problem.unknowns, self, unknowns)
        return problem, problem.x0 if init is None else problem.vector("init.x", init.x)


def flatten(
    name: str, tree: Any, dtype: DTypeLike | None = None
) -> tuple[Array, Callable[[Array], Any]]:
    """Returns a tree of real arrays as a vector, and the way back.

    The vector is float32 or float64 unless told. The way back restores the dtype of
    each leaf that held floats.
    """
    leaves, structure = jax.tree.flatten(tree)
    leaves = [checks.real_array(name, leaf) for leaf in leaves]
    dtype = checks.float_dtype(*leaves) if dtype is None else dtype
    parts = [jnp.asarray(leaf, dtype).ravel() for leaf in leaves]
    ends = np.cumsum([leaf.size for leaf in leaves])[:-1]

    def restore(part: Array, leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            part = part.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
        return part.reshape(leaf.shape)

    def unflatten(vector: Array) -> Any:
        return structure.unflatten(map(restore, jnp.split(vector, ends), leaves))

    return jnp.concatenate(parts or [jnp.zeros(0, dtype)]), unflatten
