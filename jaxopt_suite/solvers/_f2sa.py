"""F2SA-p, step by step: bilevel optimization from first derivatives alone."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import Status, checks, first_status, flatten
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.solvers._problem import minibatch, settings_status
from jaxopt_suite.solvers._stencil import Stencil, stencil

Optimizer = optax.GradientTransformation | optax.ScalarOrSchedule

# An inner gradient that has grown this much since the start, and still grows, diverges.
_DIVERGED = 1e4


class F2SAState(NamedTuple):
    """What `F2SA` carries from step to step.

    Attributes:
        count: The number of steps taken.
        x: The outer unknowns.
        ys: The inner unknowns. Each array has a leading axis for the stencil's nodes.
        outer_state: The outer optimizer's state.
        inner_states: The inner optimizer's states, one for each node.
        first_norm: The first inner gradient's norm, against which divergence is judged.
    """

    count: Array
    x: PyTree
    ys: PyTree
    outer_state: optax.OptState
    inner_states: optax.OptState
    first_norm: Array


class F2SAInfo(NamedTuple):
    """What a step of `F2SA` saw, on its last batch and before x moved.

    Attributes:
        value: The outer objective.
        hypergradient: The estimate of its gradient in x, not normalized.
        inner_residual: The largest norm of a node's inner gradient.
        status: `FINISHED`, or `UNBOUNDED` if an inner problem diverges, or `NON_FINITE`
            or `INVALID_INPUT`. After any of those three the state is unchanged.
    """

    value: Array
    hypergradient: PyTree
    inner_residual: Array
    status: Array


def _check_optimizer(name: str, value: Any) -> Any:
    if (
        inspect.isfunction(value)
        and "learning_rate" in inspect.signature(value).parameters
    ):
        raise TypeError(f"{name} must be an optimizer, got its factory: call it first.")
    kinds = optax.GradientTransformation, optax.MultiSteps
    if isinstance(value, kinds) or callable(value):
        return value
    return jnp.asarray(checks.scalar(name, value))


def _transformation(value: Any) -> optax.GradientTransformationExtraArgs:
    if isinstance(value, optax.MultiSteps):
        value = value.gradient_transformation()
    if not isinstance(value, optax.GradientTransformation):
        value = optax.sgd(value)
    return optax.with_extra_args_support(value)


def tree_norm(tree: Any) -> Array:
    """The Euclidean norm of all leaves together."""
    return safe_norm(flatten("a gradient", tree)[0])


def _combined(weights: Sequence[Any], stacked: Any, *, total: int) -> Any:
    """A weighted sum over the nodes. Differences from the first keep the digits."""

    def combine(leaf: Array) -> Array:
        rest = zip(weights[1:], leaf[1:] - leaf[0], strict=True)
        return sum((float(w) * change for w, change in rest), total * leaf[0])

    return jax.tree.map(combine, stacked)


def _recentered(nodes: Sequence[int], ys: Any) -> Any:
    split = sum(j <= 0 for j in nodes)

    def level(leaf: Array) -> Array:
        sides = jnp.split(leaf, [split])
        return jnp.concatenate([jnp.broadcast_to(x.mean(0), x.shape) for x in sides])

    return jax.tree.map(level, ys)


class F2SA(eqx.Module):
    """F2SA-p, for a loop of your own. `solve_bilevel` is the one-call form.

    It minimises `f(x, y)` over x, where y minimises `g(x, y)`. For each node j of a
    finite-difference stencil with the weights `a_j`, a step does::

        y_j <- inner_steps steps on  g(x, y) + j * nu * f(x, y)
        hypergradient = sum_j a_j * grad_x(g + j * nu * f)(x, y_j) / nu

    and then moves x against the hypergradient, whose bias is of order `nu ** order`.

    Args:
        f: The outer objective, `f(x, y, *args)`.
        inner_fn: The inner objective g, likewise. It should be strongly convex in y.
        inner_optimizer: An optax optimizer for y, or a learning rate or a schedule for
            plain SGD. Its `update` also gets `value`, `grad` and `value_fn`.
        outer_optimizer: The same for x, without those three.
        order: The paper's p. An even order solves p inner problems, and an odd one
            p + 1.
        nu: The spacing of the nodes. `g - (order // 2) * nu * f` must stay convex in y,
            and rounding errors grow as 1 / nu.
        inner_steps: The inner steps in each outer one.
        sample_fn: `sample_fn(key, *args)` returns the `args` of one minibatch, as a
            tuple. None uses `args` whole.
        shared_batches: Whether all nodes see the same batches, which cancels most of
            the noise. The paper draws them apart.
        normalize: Whether the outer optimizer gets the hypergradient scaled to norm 1.
            Plain SGD then hovers at the distance of its rate, so let that decay.
        one_sided: Whether the nodes are 0 to p. That keeps every inner problem convex
            if f is, at the price of larger weights.
        recenter: Whether each step first sets the positive nodes' y to their mean, and
            the others' to theirs. That adds bias unless the inner steps converge.

    Examples:
        >>> from jaxopt_suite import solvers
        >>> method = solvers.F2SA(
        ...     lambda x, y: (y - 3) ** 2 / 2,
        ...     lambda x, y: (y - x) ** 2 / 2,
        ...     inner_optimizer=1.0,
        ...     outer_optimizer=0.5,
        ... )
        >>> state, info = method.step(method.init(0.0, 0.0))
        >>> print(f"{info.hypergradient:.1f} {state.x:.1f}")
        -3.0 0.5

    References:
        Chen, Li, Chayti and Zhang, "Faster Gradient Methods for Highly-Smooth
        Stochastic Bilevel Optimization", arXiv 2509.02937.
    """

    _f: Callable[..., Any]
    _inner_fn: Callable[..., Any]
    _sample_fn: Callable[..., tuple[Any, ...]] | None
    _inner: Any
    _outer: Any
    _nu: Array
    _stencil: Stencil = eqx.field(static=True)
    _inner_steps: int = eqx.field(static=True)
    _shared: bool = eqx.field(static=True)
    _normalize: bool = eqx.field(static=True)
    _recenter: bool = eqx.field(static=True)

    def __init__(
        self,
        f: Callable[..., Any],
        inner_fn: Callable[..., Any],
        *,
        inner_optimizer: Optimizer,
        outer_optimizer: Optimizer = 0.1,
        order: int = 2,
        nu: ArrayLike = 0.1,
        inner_steps: int = 10,
        sample_fn: Callable[..., tuple[Any, ...]] | None = None,
        shared_batches: bool = True,
        normalize: bool = True,
        one_sided: bool = False,
        recenter: bool = False,
    ) -> None:
        checks.function("f", f)
        checks.function("inner_fn", inner_fn)
        self._shared = checks.flag("shared_batches", shared_batches)
        if sample_fn is not None:
            checks.function("sample_fn", sample_fn)
        elif not shared_batches:
            raise ValueError("shared_batches=False needs a sample_fn, got None.")
        self._f, self._inner_fn, self._sample_fn = f, inner_fn, sample_fn
        self._inner = _check_optimizer("inner_optimizer", inner_optimizer)
        self._outer = _check_optimizer("outer_optimizer", outer_optimizer)
        self._nu = jnp.asarray(checks.scalar("nu", nu, ends="()"))
        self._stencil = stencil(
            checks.count("order", order, 1), checks.flag("one_sided", one_sided)
        )
        self._inner_steps = checks.count("inner_steps", inner_steps, 1)
        self._normalize = checks.flag("normalize", normalize)
        self._recenter = checks.flag("recenter", recenter)

    def init(self, x0: PyTree[ArrayLike], y0: PyTree[ArrayLike]) -> F2SAState:
        """Returns the first state. Both starts are pytrees or Equinox models."""
        x, x_rest = checks.parameters("x0", x0)
        y, y_rest = checks.parameters("y0", y0)
        dtype = checks.float_dtype(*jax.tree.leaves((x, y)))
        x, y = jax.tree.map(lambda leaf: jnp.array(leaf, dtype), (x, y))
        count = len(self._stencil.nodes)
        ys, inner_states = jax.tree.map(
            lambda leaf: jnp.repeat(jnp.asarray(leaf)[None], count, 0),
            (y, _transformation(self._inner).init(y)),
        )
        return F2SAState(
            jnp.int32(0),
            eqx.combine(x, x_rest),
            eqx.combine(ys, y_rest),
            _transformation(self._outer).init(x),
            inner_states,
            jnp.zeros((), dtype),
        )

    def inner_solution(self, state: F2SAState) -> PyTree:
        """Returns the estimate of the y that minimises g, from the nodes' iterates."""
        ys, rest = eqx.partition(state.ys, eqx.is_inexact_array)
        return eqx.combine(_combined(self._stencil.value, ys, total=1), rest)

    def step(
        self, state: F2SAState, *, args: tuple[Any, ...] = (), key: Array | None = None
    ) -> tuple[F2SAState, F2SAInfo]:
        """Takes one outer step. It is compiled, and may be called in a `scan`.

        Args:
            state: The result of `init` or of the last step.
            args: More arguments for `f`, `inner_fn` and `sample_fn`.
            key: The random key, if there is a `sample_fn`. The step count is folded
                into it, so it may be the same at every step.
        """
        checks.instance("state", state, F2SAState, "the result of init or step")
        return self._step(state, checks.arguments(args), self._check_key(key))

    def _check_key(self, key: Any) -> Array | None:
        if self._sample_fn is None and key is not None:
            raise ValueError("key needs a sample_fn, got sample_fn=None.")
        return None if self._sample_fn is None else checks.key(key)

    def _batch(self, args: tuple[Any, ...], key: Any, index: Any) -> tuple[Any, ...]:
        return minibatch(self._sample_fn, args, key, index)

    def _values(self, x: Any, y: Any, args: tuple[Any, ...]) -> tuple[Array, Array]:
        outer, inner = self._f(x, y, *args), self._inner_fn(x, y, *args)
        return checks.objective("f", outer), checks.objective("inner_fn", inner)

    def _per_device(self, state: F2SAState, args: Any, key: Any) -> F2SAState:
        """Under shard_map, a gradient in a replicated array is summed over devices."""
        y, batch = self.inner_solution(state), self._batch(args, key, 0)
        arrays, rest = eqx.partition(state, eqx.is_array)
        settings = eqx.filter(self, eqx.is_array)
        like = self._values(state.x, y, batch), arrays, settings
        return eqx.combine(vary_like(arrays, like), rest)

    def _settings_status(self) -> Array:
        rates = [x for x in (self._inner, self._outer) if eqx.is_array(x)]
        return settings_status(tuple(rates), self._nu)

    @eqx.filter_jit
    def _step(
        self, state: F2SAState, args: tuple[Any, ...], key: Any
    ) -> tuple[F2SAState, F2SAInfo]:
        state = self._per_device(state, args, key)
        (x, ys), rest = eqx.partition((state.x, state.ys), eqx.is_inexact_array)
        old = state._replace(x=x, ys=ys)
        dtype, nodes = state.first_norm.dtype, self._stencil.nodes
        nu, inner = self._nu.astype(dtype), _transformation(self._inner)
        key = None if key is None else jax.random.fold_in(key, state.count)

        def mixed(x: Any, y: Any, node: Array, batch: Any) -> tuple[Array, Array]:
            f, g = self._values(*eqx.combine((x, y), rest), batch)
            return (g + node * nu * f).astype(dtype), f.astype(dtype)

        def solve_node(y: Any, inner_state: Any, node: Array, place: Array) -> Any:
            own = key if self._shared else jax.random.fold_in(key, place)

            def descend(carry: Any, index: Array) -> tuple[Any, Array]:
                y, inner_state = carry
                batch = self._batch(args, own, index)

                def value_fn(y: Any) -> Array:
                    return mixed(x, y, node, batch)[0]

                value, grad = jax.value_and_grad(value_fn)(y)
                change, inner_state = inner.update(
                    grad, inner_state, y, value=value, grad=grad, value_fn=value_fn
                )
                moved = optax.apply_updates(y, change), inner_state
                return moved, tree_norm(grad)

            carry = y, inner_state
            carry, norms = lax.scan(descend, carry, jnp.arange(self._inner_steps))
            batch = self._batch(args, own, self._inner_steps)
            (in_x, in_y), f = jax.grad(mixed, (0, 1), has_aux=True)(
                x, carry[0], node, batch
            )
            return carry, (in_x, f), (norms[0], tree_norm(in_y))

        start = _recentered(nodes, ys) if self._recenter else ys
        (ys, inner_states), (slopes, values), (before, after) = jax.vmap(solve_node)(
            start, state.inner_states, jnp.array(nodes, dtype), jnp.arange(len(nodes))
        )
        hypergradient = _combined(self._stencil.slope, slopes, total=0)
        direction = hypergradient = jax.tree.map(lambda a: a / nu, hypergradient)
        norm = tree_norm(hypergradient)
        if self._normalize:
            direction = jax.tree.map(
                lambda a: a / jnp.where(norm > 0, norm, 1), direction
            )
        change, outer_state = _transformation(self._outer).update(
            direction, state.outer_state, x
        )
        x = optax.apply_updates(x, change)
        value = _combined(self._stencil.value, values, total=1)

        first_norm = jnp.where(state.first_norm > 0, state.first_norm, before.max())
        grown = (after > _DIVERGED * first_norm) & (after > before)
        checked = jnp.stack([value, norm, after.max(), tree_norm(x)])
        settings = self._settings_status()
        status = first_status(
            (settings >= 0, settings),
            (grown.any(), Status.UNBOUNDED),
            (~jnp.isfinite(checked).all(), Status.NON_FINITE),
            (True, Status.FINISHED),
        )
        new = F2SAState(state.count + 1, x, ys, outer_state, inner_states, first_norm)
        new = optax.tree.where(status == Status.FINISHED, new, old)
        x, ys = eqx.combine((new.x, new.ys), rest)
        info = F2SAInfo(value, hypergradient, after.max(), status)
        return new._replace(x=x, ys=ys), info
