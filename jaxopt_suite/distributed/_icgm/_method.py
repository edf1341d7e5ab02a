"""I-CGM: one delegate does the local work, and sampled clients only send gradients.

"Non-Convex Federated Optimization under Cost-Aware Client Selection", OpenReview
FnaDv6SMd9. With g an estimate of the mean gradient at x, and f_d the delegate's loss:

    x+ ~ argmin over y of  f_d(y) + <g - grad f_d(x), y - x> + lambda |y - x|^2 / 2,
    g+ = (1 - beta) g + beta G + mean over the sample of (grad f_i(x+) - grad f_i(x)),

where G is SAGA's or SVRG's estimate at x. That is `ICGM._step`. The first line is
`ICGM._local_work`, and the second is `RecursiveGradient.update`, in `_estimators`.
That lambda follows the gradients' differences along the steps, in `_tracked`, is ours.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    Report,
    Status,
    checks,
    filter_jit,
    first_status,
    fori_loop,
    per_device,
    refuse_derivative,
    solve,
)
from jaxopt_suite._numerics import all_finite, largest_eigenvalue, ratio, safe_norm
from jaxopt_suite.distributed._accuracy import EXACT_DIAGONAL
from jaxopt_suite.distributed._icgm._estimators import (
    SAGA,
    SVRG,
    GradientEstimator,
    RecursiveGradient,
    Round,
)
from jaxopt_suite.distributed._icgm._federated import (
    Clients,
    Federated,
    FederatedSolution,
    FederatedState,
    Ledger,
    Setup,
    optional_count,
)
from jaxopt_suite.distributed._nodes import mesh_of

if TYPE_CHECKING:
    import lineax as lx

Estimator = Literal["rg_saga", "rg_svrg", "exact"] | GradientEstimator
# Clients that are alike would get no proximal term and endless local work.
_LEAST_SPREAD = 0.01
# The constants of similarity keep at least this share in a step.
_DECAY = 0.8
# A difference of gradients tells something if it is this many times their rounding.
_NOISE_FACTOR = 16
# Unknowns whose curvatures differ by more than this factor are rescaled.
_WIDEST_DIAGONAL = 300


class Similarity(NamedTuple):
    """The constants that I-CGM's settings follow from. f is the mean of the f_i.

    Attributes:
        delegate_gap: The Lipschitz constant of the gradient of f less the delegate's
            loss.
        spread: The root mean square of that constant over all clients.
        smoothness: The Lipschitz constant of the delegate's gradient.
    """

    delegate_gap: Any
    spread: Any
    smoothness: Any


class ICGMMemory(NamedTuple):
    """The constants in use, and the estimator's state."""

    similarity: Similarity
    estimator: Any


class _LocalIterate(NamedTuple):
    y: Array
    gradient: Array  # of the delegate's subproblem
    best: Array
    least: Array  # the norm of the gradient at `best`


class ICGM(eqx.Module):
    """I-CGM, for a loop of your own. `icgm` is the one-call form.

    The arguments are those of `icgm`.
    Each step may get other data, such as fresh minibatches.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import distributed
        >>> method = distributed.ICGM(lambda x, own: (x - own) ** 2)
        >>> data, key = jnp.array([1.0, 2.0, 3.0, 6.0]), jax.random.key(0)
        >>> state = method.init(0.0, data, key=key)
        >>> for _ in range(5):
        ...     state = method.step(state, data, key=key)
        >>> print(f"{state.x:.2f}", state.ledger.random_rounds)
        3.00 5
    """

    _f: Callable[..., Any]
    _estimator: GradientEstimator | None
    _similarity: Similarity | None
    _weight: Array | None
    _per_round: int | None = eqx.field(static=True)
    _local_steps: int | None = eqx.field(static=True)
    _delegate: int = eqx.field(static=True)
    _mesh: Mesh | None = eqx.field(static=True)

    def _step(
        self, clients: Clients, state: FederatedState, key: Array
    ) -> FederatedState:
        count = state.count + 1
        keys = jax.random.split(jax.random.fold_in(key, count), 3)
        x, own_change, calls = self._local_work(clients, state, keys[0])
        tracks = self._similarity is None and self._weight is None
        ledger = state.ledger.plus(Ledger(delegate_rounds=1, local_calls=calls))
        if self._estimator is None:
            gradient, memory, used = clients.mean_gradient(x), None, clients.full_pass
            after, before = gradient[None], state.gradient[None]
        else:
            round = Round(x, state.x, clients.draw(keys[1]), keys[2], clients)
            after, before = round.gradients(x), round.gradients(state.x)
            gradient, memory, used = self._estimator.update(
                state.memory.estimator, round, after
            )
            # A recursive gradient has paid for those at the last point.
            unpaid = tracks and not isinstance(self._estimator, RecursiveGradient)
            used = used.plus(Ledger(random_rounds=1, local_calls=1 + unpaid))
        similarity = state.memory.similarity
        if tracks:
            apart = after - before - own_change
            similarity = _tracked(similarity, clients.unit, state.x, x, after, apart)
        memory = ICGMMemory(similarity, memory)
        return FederatedState(count, x, gradient, ledger.plus(used), memory)

    def _local_work(
        self, clients: Clients, state: FederatedState, key: Array
    ) -> tuple[Array, Array, Array]:
        """Returns the delegate's next point, its gradient's change, and its calls."""
        x, similarity = state.x, self._similarity or state.memory.similarity
        gap, spread, smoothness = (c.astype(x.dtype) for c in similarity)
        size = jnp.where(smoothness + gap > 0, smoothness + gap, 1)
        least, sampling = _LEAST_SPREAD * size, clients.count**0.5 / clients.per_round
        weight = gap + jnp.maximum(spread * sampling, least * min(sampling, 1))
        spread = jnp.maximum(spread, least)
        weight = weight if self._weight is None else self._weight.astype(x.dtype)
        steps = self._local_steps
        if steps is None:  # geometric, of mean smoothness / spread
            uniform = jax.random.uniform(key, dtype=jnp.float32, minval=1e-30)
            stop = jnp.minimum(spread / smoothness, 1)
            more = jnp.nan_to_num(jnp.log(uniform) / jnp.log1p(-stop))
            steps = 1 + more.astype(jnp.int32)

        def work(data: Any) -> tuple[Array, Array]:
            own, metric = clients.gradient(x, data), clients.unit**2
            shift = state.gradient - own

            def descend(_: Array, last: _LocalIterate) -> _LocalIterate:
                y = last.y - metric * last.gradient / (weight + smoothness)
                gradient = clients.gradient(y, data) + shift + weight * (y - x) / metric
                if self._local_steps is None:
                    return _LocalIterate(y, gradient, y, last.least)
                norm = safe_norm(clients.unit * gradient)
                best = jnp.where(norm >= last.least, last.best, y)
                return _LocalIterate(y, gradient, best, jnp.minimum(norm, last.least))

            first = _LocalIterate(x, state.gradient, x, jnp.asarray(jnp.inf, x.dtype))
            y = fori_loop(0, steps, descend, first).best
            return y, clients.gradient(y, data) - own

        return *clients.one(self._delegate, work), jnp.int32(steps + 1)

    def _start(self, clients: Clients, x: Array, key: Array) -> FederatedState:
        similarity = self._similarity or _similarity_at(clients, x, self._delegate)
        similarity = Similarity(*(c.astype(x.dtype) for c in similarity))
        if self._estimator is None:
            gradient, memory, ledger = clients.mean_gradient(x), None, clients.full_pass
        else:
            keys = jax.random.split(jax.random.fold_in(key, 0))
            round = Round(x, x, clients.draw(keys[0]), keys[1], clients)
            gradient, memory, ledger = self._estimator.init(round)
        memory, ledger = ICGMMemory(similarity, memory), Ledger().plus(ledger)
        return FederatedState(jnp.int32(0), x, gradient, ledger, memory)

    def __init__(
        self,
        f: Callable[..., Any],
        *,
        clients_per_round: int | None = None,
        estimator: Estimator = "rg_saga",
        similarity: Similarity | None = None,
        proximal_weight: ArrayLike | None = None,
        local_steps: int | None = None,
        delegate: int = 0,
        devices: Sequence[Any] | None = None,
    ) -> None:
        checks.function("f", f)
        self._f, self._estimator = f, _check_estimator(estimator)
        if similarity is not None:
            checks.instance("similarity", similarity, Similarity, "a Similarity")
            constants = (
                jnp.asarray(checks.scalar("similarity", x)) for x in similarity
            )
            similarity = Similarity(*constants)
        self._similarity, self._weight = similarity, None
        if proximal_weight is not None:
            weight = checks.scalar("proximal_weight", proximal_weight, ends="()")
            self._weight = jnp.asarray(weight)
        self._per_round = optional_count("clients_per_round", clients_per_round)
        self._local_steps = optional_count("local_steps", local_steps)
        self._delegate = checks.count("delegate", delegate)
        self._mesh = mesh_of(devices)

    def init(
        self,
        x0: PyTree[ArrayLike],
        data: PyTree[ArrayLike],
        *,
        key: Array,
        args: tuple[Any, ...] = (),
    ) -> FederatedState:
        """Returns the first state, with its estimate of the gradient."""
        return self._run(self._problem(x0, data, args), None, checks.key(key))

    def step(
        self,
        state: FederatedState,
        data: PyTree[ArrayLike],
        *,
        key: Array,
        args: tuple[Any, ...] = (),
    ) -> FederatedState:
        """Takes one step. Its count is folded into `key`, which may stay the same."""
        checks.instance("state", state, FederatedState, "the result of init or step")
        problem = self._problem(state.x, data, args)
        return self._run(problem, state._replace(x=None), checks.key(key))

    def _problem(self, x: Any, data: Any, args: Any) -> Clients:
        problem = Clients(self._f, x, data, args, self._per_round, self._mesh)
        _check_delegate(self._delegate, problem.count)
        return problem

    @filter_jit
    def _run(self, problem: Clients, state: Any, key: Array) -> FederatedState:
        def run(local: Clients, method: ICGM, state: Any, key: Array) -> Any:
            step = functools.partial(method._step, local, key=key)
            if state is not None:
                return step(state._replace(x=local.x0))
            # Typed as the later states are, for a user's loop inside `shard_map`.
            return per_device(step, method._start(local, local.x0, key))

        found = problem.on_each_device(run, self, state, key)
        return found._replace(x=problem.whole(found.x))


def _tracked(
    last: Similarity, unit: Any, x: Array, y: Array, gradients: Array, apart: Array
) -> Similarity:
    """Scales the gap and the spread to what a step from x to y met.

    They rise at once and fall slowly. Too low a weight makes the steps swing where the
    clients differ most, and so raises itself.

    Args:
        last: The constants so far.
        unit: That of each unknown.
        x: The last point.
        y: The new one.
        gradients: Some clients' at y.
        apart: How each of those changed, less the delegate's change.
    """

    def root_mean_square(rows: Array) -> Array:
        return safe_norm(unit * rows) / len(rows) ** 0.5

    difference, size = (
        root_mean_square(apart),
        jnp.hypot(last.delegate_gap, last.spread),
    )
    terms = root_mean_square(gradients) + last.smoothness * safe_norm(y / unit)
    seen = difference / safe_norm((y - x) / unit)
    known = difference > _NOISE_FACTOR * jnp.finfo(x.dtype).eps * terms
    new = jnp.where(known & jnp.isfinite(seen), jnp.maximum(seen, _DECAY * size), size)
    return last._replace(
        delegate_gap=new * ratio(last.delegate_gap, size),
        spread=new * jnp.where(size > 0, ratio(last.spread, size), 1),
    )


class _ICGMSolver(Federated):
    """`ICGM` on the driver. Where it sets its own steps, it rescales the unknowns."""

    icgm: ICGM = eqx.field(kw_only=True)

    def prepare(self, problem: Clients, x: Array) -> Setup:
        setup, icgm = super().prepare(problem, x), self.icgm
        own_steps = icgm._similarity is None and icgm._weight is None
        uneven = setup.diagonal.max() > _WIDEST_DIAGONAL * setup.diagonal.min()
        rescaled = setup.curved & uneven & (own_steps and len(x) <= EXACT_DIAGONAL)
        unit = jnp.where(rescaled, lax.rsqrt(setup.diagonal), 1)
        return setup._replace(clients=eqx.tree_at(lambda x: x.unit, problem, unit))

    def init(
        self, problem: Setup, x: Array, warm: FederatedSolution | None
    ) -> FederatedState:
        fresh = self.icgm._start(problem.clients, problem.clients.x0, self.key)
        if warm is None:
            return fresh
        last = problem.restored(warm, fresh)
        # The constants must be those of the units in use.
        similarity = optax.tree.where(
            jnp.any(problem.clients.unit != 1),
            fresh.memory.similarity,
            last.memory.similarity,
        )
        return last._replace(memory=last.memory._replace(similarity=similarity))

    def step(self, problem: Setup, state: FederatedState) -> FederatedState:
        return self.icgm._step(problem.clients, state, self.key)

    def report(self, problem: Setup, state: FederatedState) -> Report:
        given = jnp.array([0.0, *(self.icgm._similarity or ())])
        weight = 1.0 if self.icgm._weight is None else self.icgm._weight
        valid = all_finite(given, weight) & (given >= 0).all() & (weight > 0)
        report = super().report(problem, state)
        status = first_status((~valid, Status.INVALID_INPUT), (True, report.status))
        return report._replace(status=status)


def _check_estimator(estimator: Any) -> GradientEstimator | None:
    if isinstance(estimator, GradientEstimator):
        return estimator
    checks.choice("estimator", estimator, ("rg_saga", "rg_svrg", "exact"))
    if estimator == "exact":
        return None
    return RecursiveGradient(SAGA() if estimator == "rg_saga" else SVRG())


def _check_delegate(delegate: int, count: int) -> None:
    """Refuses a client that does not exist."""
    if delegate >= count:
        raise ValueError(
            f"delegate must be one of the {count} clients, got {delegate}."
        )


def _similarity_at(clients: Clients, x: Array, delegate: int) -> Similarity:
    """Runs power iterations on the Hessians at x."""

    def product(data: Any, v: Array) -> Array:
        return clients.unit * clients.hessian_product(x, clients.unit * v, data)

    def own(v: Array) -> Array:
        return clients.one(delegate, lambda data: product(data, v))

    def mean(v: Array) -> Array:
        return clients.mean(lambda data: product(data, v))

    smoothness = largest_eigenvalue(own, 0 * x)[0]
    gap = largest_eigenvalue(lambda v: mean(v) - own(v), 0 * x)[0]
    unit = jnp.where(smoothness + gap > 0, smoothness + gap, 1)  # squares may overflow

    def variance(v: Array) -> Array:
        # The mean of (H_i - H)^2 v. The outer H drops out, as the deviations sum to 0.
        common = mean(v)
        found = clients.mean(
            lambda own: product(own, (product(own, v) - common) / unit)
        )
        return found / unit

    spread = unit * jnp.sqrt(largest_eigenvalue(variance, 0 * x)[0])
    return Similarity(gap, spread, smoothness)


@filter_jit
def _estimate(problem: Clients, delegate: int) -> Similarity:
    found = problem.on_each_device(
        lambda local: _similarity_at(local, local.x0, delegate)
    )
    return refuse_derivative(found, "estimate_similarity has no derivative.")


def estimate_similarity(
    f: Callable[..., Any],
    x: PyTree[ArrayLike],
    data: PyTree[ArrayLike],
    *,
    args: tuple[Any, ...] = (),
    delegate: int = 0,
    devices: Sequence[Any] | None = None,
) -> Similarity:
    """Estimates how differently the clients' gradients change around a point.

    The constants are norms of the Hessians at x and of their differences, from power
    iterations that approach them from below. They are exact for quadratics. For other
    losses take the largest over some points, such as the iterates of a short run.

    Args:
        f: One client's loss, `f(x, its_data, *args)`.
        x: The point, a pytree or an Equinox model.
        data: A pytree of arrays with a first axis of clients.
        args: More arguments for `f`.
        delegate: The client that will do the local work.
        devices: Spreads the clients over these devices.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import distributed
        >>> found = distributed.estimate_similarity(
        ...     lambda x, c: c * x**2 / 2, 0.0, jnp.array([9.0, 11.0]))
        >>> print(*(f"{constant:.1f}" for constant in found))
        1.0 1.0 9.0
    """
    problem = Clients(f, x, data, args, None, mesh_of(devices), "x")
    _check_delegate(checks.count("delegate", delegate), problem.count)
    return _estimate(problem, int(delegate))


def icgm(
    f: Callable[..., Any],
    x0: PyTree[ArrayLike],
    data: PyTree[ArrayLike],
    *,
    key: Array,
    args: tuple[Any, ...] = (),
    clients_per_round: int | None = None,
    estimator: Estimator = "rg_saga",
    similarity: Similarity | None = None,
    proximal_weight: ArrayLike | None = None,
    local_steps: int | None = None,
    delegate: int = 0,
    devices: Sequence[Any] | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 10_000,
    max_cost: ArrayLike | None = None,
    prices: ArrayLike | Sequence[float] = (1.0, 1.0),
    init: FederatedSolution | None = None,
    linear_solver: "lx.AbstractLinearSolver | None" = None,
    history: bool = False,
    progress: bool = False,
) -> FederatedSolution:
    """Minimises the mean of the clients' smooth losses, of whom few answer in a round.

    With g the estimate of the mean gradient at x, the delegate d takes gradient steps
    on::

        f_d(y) + <g - grad f_d(x), y - x> + proximal_weight * |y - x|^2 / 2

    and its y is the next x. Then one round of random clients updates g. The losses need
    not be convex, and the more alike they are, the fewer rounds it takes.

    The status is `SOLVED` when the true gradient is within `rtol` of the clients' own,
    entry by entry, and a Newton step confirms that in each unknown; or when its norm is
    at most `atol`. That is tested only once g is small, and is not on the ledger.
    Derivatives of `x` and `value` are implicit, and need an isolated solution.

    Args:
        f: One client's loss, `f(x, its_data, *args)`.
        x0: The start, a pytree or an Equinox model.
        data: A pytree of arrays with a first axis of clients. For unequal amounts, pass
            what `stack_nodes` returns, and let f skip the padding.
        key: The random key.
        args: More arguments for `f`.
        clients_per_round: How many a round reaches. None is the root of their number.
        estimator: "rg_saga", which asks all clients only twice; "rg_svrg", for which
            they store nothing; "exact", which asks all in every step; or a
            `GradientEstimator`.
        similarity: The constants that set the step sizes, which then stay fixed as in
            the paper. None calls `estimate_similarity` at `x0`, which is not on the
            ledger. Without a `proximal_weight`, the gap and the spread then follow how
            differently the sampled gradients change along the steps.
        proximal_weight: The paper's lambda. None is
            `delegate_gap + spread * sqrt(clients) / clients_per_round`. Raise it if the
            run diverges.
        local_steps: A fixed number of local steps, of which the one with the least
            gradient is kept. None draws a geometric number of mean `smoothness /
            spread`.
        delegate: The client that does the local work.
        devices: Spreads the clients over these devices, in equal consecutive blocks.
            Their data never moves. None simulates all on one.
        rtol: The relative tolerance. None is the root of the dtype's precision.
        atol: The absolute tolerance. None is 0.
        max_steps: The step limit.
        max_cost: Ends the run as `MAX_STEPS` once the ledger costs this much.
        prices: For `max_cost`, those of a freely chosen round and of a random one.
        init: An earlier solution with the same estimator, to go on from.
        linear_solver: A lineax solver for the Hessian in derivatives. None is a dense
            LU factorization.
        history: Whether to record the objective and the norm of g at each step.
        progress: Whether to show a bar.

    Returns:
        A `FederatedSolution`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import distributed
        >>> def loss(x, own):
        ...     return own["weight"] * (x - own["target"]) ** 2
        >>> data = {"weight": jnp.array([2.0, 2, 1, 1]), "target": jnp.arange(4.0) * 6}
        >>> found = distributed.icgm(loss, 0.0, data, key=jax.random.key(0)).check()
        >>> print(f"{found.x:.1f}", found.ledger.chosen_rounds)
        7.0 4

    References:
        "Non-Convex Federated Optimization under Cost-Aware Client Selection",
        OpenReview FnaDv6SMd9.
    """
    method = ICGM(
        f,
        clients_per_round=clients_per_round,
        estimator=estimator,
        similarity=similarity,
        proximal_weight=proximal_weight,
        local_steps=local_steps,
        delegate=delegate,
        devices=devices,
    )
    problem = method._problem(x0, data, args)
    shows_value = checks.flag("history", history) | checks.flag("progress", progress)
    solver = _ICGMSolver(
        shows_value, key, rtol, atol, max_cost, prices, linear_solver, icgm=method
    )
    return solve(solver, problem, init, max_steps, history, progress)
