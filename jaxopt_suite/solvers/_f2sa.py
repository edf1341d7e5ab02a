"""F2SA-p: bilevel optimization from first derivatives alone.

Chen, Li, Chayti and Zhang, "Faster Gradient Methods for Highly-Smooth Stochastic
Bilevel Optimization", arXiv 2509.02937.

The hypergradient of f(x, y*(x)), where y* minimises g, is the derivative at nu = 0 of
grad_x min_y (g + nu f). A finite difference of order p, with nodes j and weights a_j,
estimates it (`F2SA._hypergradient`), and `F2SA._step` follows it:

    y_j <- some steps on  g(x, y) + j nu f(x, y),
    Phi = sum_j a_j grad_x (g + j nu f)(x, y_j) / nu,    x <- x - eta Phi / |Phi|.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from jaxopt_suite._core import (
    RUNNING,
    Method,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    filter_jit,
    first_status,
    flatten,
    per_device,
    scan,
    settings,
    solve,
)
from jaxopt_suite._numerics import (
    all_finite,
    apply_gradients,
    minibatch,
    ratio,
    safe_norm,
)

Optimizer = optax.GradientTransformation | optax.ScalarOrSchedule

# An inner gradient that has grown this much since the start, and still grows, diverges.
_DIVERGED = 1e4


class Stencil(NamedTuple):
    """Integer nodes, and the weights that give a function's slope and value at 0."""

    nodes: tuple[int, ...]
    slope: tuple[Fraction, ...]
    value: tuple[Fraction, ...]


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


class _Node(NamedTuple):
    """One inner problem after its steps."""

    y: Any
    state: Any
    gradient: Any  # in x
    f: Array
    first_norm: Array  # of the gradient in y
    last_norm: Array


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
    _stencil: Stencil = eqx.field(static=True)
    _inner_steps: int = eqx.field(static=True)
    _shared: bool = eqx.field(static=True)
    _normalize: bool = eqx.field(static=True)
    _recenter: bool = eqx.field(static=True)
    _nu: settings.Real = settings.positive()

    def _hypergradient(
        self, state: F2SAState, rest: Any, args: tuple[Any, ...], key: Any
    ) -> tuple[Any, _Node]:
        """Returns Phi, and the inner problems. `rest` is what else the models hold."""
        dtype, js = state.first_norm.dtype, self._stencil.nodes
        nu = self._nu.astype(dtype)

        def solve_node(y: Any, inner_state: Any, j: Array, index: Array) -> _Node:
            def loss_fn(x: Any, y: Any, batch: Any) -> tuple[Array, Array]:
                f, g = self._values(*eqx.combine((x, y), rest), batch)
                return (g + j * nu * f).astype(dtype), f.astype(dtype)

            own = key if self._shared else jax.random.fold_in(key, index)
            return self._solve_node(loss_fn, state.x, y, inner_state, args, own)

        ys = _recentered(js, state.ys) if self._recenter else state.ys
        nodes = jax.vmap(solve_node)(
            ys, state.inner_states, jnp.array(js, dtype), jnp.arange(len(js))
        )
        difference = _combined(self._stencil.slope, nodes.gradient, total=0)
        return jax.tree.map(lambda a: a / nu, difference), nodes

    def _solve_node(
        self,
        loss_fn: Callable[..., Any],
        x: Any,
        y: Any,
        inner_state: Any,
        args: tuple[Any, ...],
        key: Any,
    ) -> _Node:
        """Takes the inner steps on `loss_fn(x, y, batch)`, which also returns f."""
        optimizer = _transformation(self._inner)

        def descend(carry: Any, index: Array) -> tuple[Any, Array]:
            y, state = carry
            batch = minibatch(self._sample_fn, args, key, index)

            def value_fn(y: Any) -> Array:
                return loss_fn(x, y, batch)[0]

            value, grad = jax.value_and_grad(value_fn)(y)
            change, state = optimizer.update(
                grad, state, y, value=value, grad=grad, value_fn=value_fn
            )
            return (optax.apply_updates(y, change), state), _tree_norm(grad)

        (y, state), norms = scan(
            descend, (y, inner_state), jnp.arange(self._inner_steps)
        )
        batch = minibatch(self._sample_fn, args, key, self._inner_steps)
        (in_x, in_y), f = jax.grad(loss_fn, (0, 1), has_aux=True)(x, y, batch)
        return _Node(y, state, in_x, f, norms[0], _tree_norm(in_y))

    @filter_jit
    def _step(
        self, state: F2SAState, args: tuple[Any, ...], key: Any
    ) -> tuple[F2SAState, F2SAInfo]:
        """Moves x against Phi, unless an inner problem diverges."""
        state = self._per_device(state, args, key)
        (x, ys), rest = eqx.partition((state.x, state.ys), eqx.is_inexact_array)
        old = state._replace(x=x, ys=ys)
        key = None if key is None else jax.random.fold_in(key, old.count)

        hypergradient, nodes = self._hypergradient(old, rest, args, key)
        direction, norm = hypergradient, _tree_norm(hypergradient)
        if self._normalize:
            direction = jax.tree.map(lambda a: ratio(a, norm), hypergradient)
        x, outer_state = apply_gradients(
            _transformation(self._outer), x, old.outer_state, direction
        )

        value = _combined(self._stencil.value, nodes.f, total=1)
        residual = nodes.last_norm.max()
        first = jnp.where(old.first_norm > 0, old.first_norm, nodes.first_norm.max())
        diverges = nodes.last_norm > jnp.maximum(_DIVERGED * first, nodes.first_norm)
        status = first_status(
            (self._invalid(), Status.INVALID_INPUT),
            (diverges.any(), Status.UNBOUNDED),
            (~all_finite(value, norm, residual, _tree_norm(x)), Status.NON_FINITE),
            (True, Status.FINISHED),
        )
        new = F2SAState(old.count + 1, x, nodes.y, outer_state, nodes.state, first)
        new = optax.tree.where(status == Status.FINISHED, new, old)
        x, ys = eqx.combine((new.x, new.ys), rest)
        info = F2SAInfo(value, hypergradient, residual, status)
        return new._replace(x=x, ys=ys), info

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
        checks.optional_function("sample_fn", sample_fn)
        if sample_fn is None and not shared_batches:
            raise ValueError("shared_batches=False needs a sample_fn, got None.")
        self._f, self._inner_fn, self._sample_fn = f, inner_fn, sample_fn
        self._inner = _check_optimizer("inner_optimizer", inner_optimizer)
        self._outer = _check_optimizer("outer_optimizer", outer_optimizer)
        self._nu = nu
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

    def _values(self, x: Any, y: Any, args: tuple[Any, ...]) -> tuple[Array, Array]:
        outer, inner = self._f(x, y, *args), self._inner_fn(x, y, *args)
        return checks.objective("f", outer), checks.objective("inner_fn", inner)

    def _per_device(self, state: F2SAState, args: Any, key: Any) -> F2SAState:
        y, batch = self.inner_solution(state), minibatch(self._sample_fn, args, key, 0)
        arrays, rest = eqx.partition(state, eqx.is_array)
        numbers = arrays, eqx.filter(self, eqx.is_array)
        arrays = per_device(
            lambda _: (self._values(state.x, y, batch), numbers), arrays
        )
        return eqx.combine(arrays, rest)

    def _invalid(self) -> Array:
        invalid = settings.invalid(self)
        for rate in filter(eqx.is_array, (self._inner, self._outer)):
            invalid |= ~jnp.isfinite(rate) | (rate < 0)
        return invalid


def stencil(order: int, one_sided: bool) -> Stencil:
    """Returns the stencil whose slope is exact for polynomials of this degree."""
    first = 0 if one_sided else -(order // 2)
    others = [j for j in range(first, first + order + 1) if j]

    def at_zero(j: int) -> Fraction:
        """The Lagrange polynomial of j on the nodes other than 0."""
        return math.prod(
            (Fraction(k, k - j) for k in others if k != j), start=Fraction(1)
        )

    slope = {j: at_zero(j) / j for j in others}
    value = {j: at_zero(j) for j in others}
    if center := -sum(slope.values()):  # 0 if the nodes are symmetric
        slope[0] = Fraction(center)
        value = {j: Fraction(j == 0) for j in slope}
    nodes = tuple(sorted(slope))
    return Stencil(nodes, *(tuple(w[j] for j in nodes) for w in (slope, value)))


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


def _tree_norm(tree: Any) -> Array:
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


class BilevelSolution(Solution):
    """What `solve_bilevel` returns.

    `value` is f at x and y on all of `args`. `residual` is the norm of the last
    hypergradient estimate, and the history holds minibatch estimates.

    Attributes:
        y: The inner solution, as it stood before the last move of x.
        inner_residual: The norm of g's gradient in y at x and y, on all of `args`. If
            it is not small, neither `value` nor the hypergradients are accurate.
        state: The `F2SAState`, from which `init` or `F2SA.step` goes on.
    """

    y: PyTree
    inner_residual: Float[Array, "*batch"]
    state: F2SAState


class _Bilevel(Problem):
    first: F2SAState
    args: tuple[Any, ...]
    key: Array | None

    @property
    def dtype(self) -> Any:
        return self.first.first_norm.dtype


class _State(NamedTuple):
    arrays: F2SAState  # without what else a model holds
    value: Array
    residual: Array
    status: Array


class _F2SASolver(Method):
    """A fixed number of `F2SA`'s steps."""

    name, best_by = "F2SA", "last"
    solution = resumes = BilevelSolution

    f2sa: F2SA

    def _evaluate(
        self, problem: _Bilevel, state: F2SAState
    ) -> tuple[Any, Array, Array]:
        """Returns y, and f and the inner gradient's norm on all the data."""
        y = self.f2sa.inner_solution(state)
        gradient_fn = eqx.filter_grad(
            lambda y: self.f2sa._values(state.x, y, problem.args)[::-1], has_aux=True
        )
        gradient, value = gradient_fn(y)
        return y, value.astype(problem.dtype), _tree_norm(gradient)

    def init(self, problem: _Bilevel, x: None, warm: BilevelSolution | None) -> _State:
        state = problem.first
        if warm is not None:
            found, wanted = eqx.filter((warm.state, state), eqx.is_array)
            checks.same_shapes("init.state", found, "these starts and settings", wanted)
            state = eqx.combine(
                jax.tree.map(lambda a, b: a.astype(b.dtype), found, wanted), state
            )
        state = self.f2sa._per_device(state, problem.args, problem.key)
        _, value, norm = self._evaluate(problem, state)
        arrays = eqx.filter(state, eqx.is_array)
        status = first_status(
            (self.f2sa._invalid(), Status.INVALID_INPUT),
            (~all_finite(norm, arrays.x, arrays.ys), Status.NON_FINITE),
        )
        return _State(arrays, value, jnp.zeros_like(value), status)

    def step(self, problem: _Bilevel, state: _State) -> _State:
        whole = eqx.combine(state.arrays, problem.first)
        whole, info = self.f2sa._step(whole, problem.args, problem.key)
        status = jnp.where(info.status == Status.FINISHED, RUNNING, info.status)
        return _State(
            eqx.filter(whole, eqx.is_array),
            info.value,
            _tree_norm(info.hypergradient),
            status,
        )

    def report(self, problem: _Bilevel, state: _State) -> Report:
        return Report((), state.value, state.residual, None, state.status)

    def fields(
        self, problem: _Bilevel, found: Solution, state: _State
    ) -> dict[str, Any]:
        whole = eqx.combine(state.arrays, problem.first)
        y, value, norm = self._evaluate(problem, whole)
        failed = found.success & ~all_finite(value, norm)
        status = first_status((failed, Status.NON_FINITE), (True, found.status))
        return {
            "x": whole.x,
            "y": y,
            "value": value,
            "status": status,
            "inner_residual": norm,
            "state": whole,
        }

    def refusal(self, problem: _Bilevel) -> str:
        return (
            "solve_bilevel has no derivative: a fixed number of steps ends at no root. "
            "Apply jax.lax.stop_gradient to its inputs."
        )


def solve_bilevel(
    f: Callable[..., Any],
    inner_fn: Callable[..., Any],
    x0: PyTree[ArrayLike],
    y0: PyTree[ArrayLike],
    *,
    inner_optimizer: Optimizer,
    outer_optimizer: Optimizer = 0.1,
    args: tuple[Any, ...] = (),
    sample_fn: Callable[..., tuple[Any, ...]] | None = None,
    key: Array | None = None,
    num_steps: int = 1000,
    order: int = 2,
    nu: ArrayLike = 0.1,
    inner_steps: int = 10,
    shared_batches: bool = True,
    normalize: bool = True,
    one_sided: bool = False,
    recenter: bool = False,
    init: BilevelSolution | None = None,
    history: bool = False,
    progress: bool = False,
) -> BilevelSolution:
    """Minimises `f(x, y)` over x, where y minimises `g(x, y)`, by F2SA-p.

    It takes only gradients, on minibatches if you like; `F2SA` gives the rule. There is
    no optimality test: `FINISHED` says that the steps were taken. An inner problem that
    diverges ends the run as `UNBOUNDED`, or `NON_FINITE` if it overflows at once. Then
    lower the inner rate or `nu`, or pass `one_sided=True`.

    Args:
        f: The outer objective, `f(x, y, *args)`.
        inner_fn: The inner objective g, likewise. It should be strongly convex in y.
        x0: The first outer unknowns, a pytree or an Equinox model.
        y0: The first inner unknowns, likewise.
        inner_optimizer: An optax optimizer for y, or a learning rate or a schedule for
            plain SGD. A new optimizer object compiles again, and a new rate does not.
        outer_optimizer: The same for x.
        args: More arguments for `f`, `inner_fn` and `sample_fn`.
        sample_fn: `sample_fn(key, *args)` returns the `args` of one minibatch, as a
            tuple. None uses `args` whole.
        key: The random key, if there is a `sample_fn`.
        num_steps: The number of outer steps.
        order: The paper's p. The bias is of order `nu ** order`.
        nu: The spacing of the nodes. `g - (order // 2) * nu * f` must stay convex in y.
        inner_steps: The inner steps in each outer one.
        shared_batches: Whether all nodes see the same batches.
        normalize: Whether the outer optimizer gets the hypergradient scaled to norm 1.
        one_sided: Whether the nodes are 0 to p, and none is negative.
        recenter: Whether each step first levels the nodes on each side of 0.
        init: An earlier solution with the same optimizers and nodes, to go on from.
        history: Whether to record f and the hypergradient's norm at each step.
        progress: Whether to show a bar.

    Returns:
        A `BilevelSolution`, with the last iterate of a step that did not fail. It has
        no derivative.

    Examples:
        The ridge weight `exp(x)` that shrinks a fit of 2 to the wanted 1:

        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import solvers
        >>> found = solvers.solve_bilevel(
        ...     lambda x, y: (y - 1) ** 2,
        ...     lambda x, y: (y - 2) ** 2 + jnp.exp(x) * y**2,
        ...     1.0,
        ...     0.0,
        ...     inner_optimizer=0.1,
        ...     outer_optimizer=0.5,
        ...     normalize=False,
        ...     num_steps=100,
        ... ).check()
        >>> print(f"{jnp.exp(found.x):.2f} {found.y:.2f}")
        1.00 1.00

    References:
        Chen, Li, Chayti and Zhang, "Faster Gradient Methods for Highly-Smooth
        Stochastic Bilevel Optimization", arXiv 2509.02937.
    """
    method = F2SA(
        f,
        inner_fn,
        inner_optimizer=inner_optimizer,
        outer_optimizer=outer_optimizer,
        order=order,
        nu=nu,
        inner_steps=inner_steps,
        sample_fn=sample_fn,
        shared_batches=shared_batches,
        normalize=normalize,
        one_sided=one_sided,
        recenter=recenter,
    )
    problem = _Bilevel(
        method.init(x0, y0), checks.arguments(args), method._check_key(key)
    )
    num_steps = checks.count("num_steps", num_steps)
    return solve(_F2SASolver(method), problem, init, num_steps, history, progress)
