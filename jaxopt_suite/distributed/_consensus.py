"""What the decentralized methods share: the nodes, the stopping test and the result."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree

from jaxopt_suite._core import (
    Report,
    Solution,
    Status,
    checks,
    envelope,
    first_status,
    flatten,
    implicit_root,
    iterate,
    refuse_derivative,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import all_finite
from jaxopt_suite.distributed._accuracy import hessian_diagonal, is_accurate
from jaxopt_suite.distributed._devices import check_even, mesh_of, on_devices, total
from jaxopt_suite.distributed._losses import RowLoss
from jaxopt_suite.distributed._mixing import mixer
from jaxopt_suite.distributed._network import Network
from jaxopt_suite.distributed._terms import ElasticNet, Prox, Proximal, Term

# Features whose sizes differ by more than this factor are rescaled.
_ALIKE = 10
_NO_DERIVATIVE = (
    "A decentralized solution has derivatives only for LeastSquares or Logistic with "
    "an ElasticNet or no regularizer. Apply jax.lax.stop_gradient to the inputs."
)


class ConsensusSolution(Solution):
    """What the decentralized methods return. `x` is the mean of the nodes' copies.

    `residual` is the larger of the copies' distance from x, and of the nodes' mean
    subgradient over their mean curvature. Unknowns are weighted by their curvatures.

    Attributes:
        copies: Each node's last x, with a first axis of nodes.
        rounds: The rounds of talk between neighbours. The stopping test is not counted.
        vectors_sent: How many vectors of x's size each node sent to each neighbour.
        step_size: The beta or the learning rate that was used.
    """

    copies: PyTree[Array]
    rounds: Int[Array, "*batch"]
    vectors_sent: Int[Array, "*batch"]
    step_size: Float[Array, "*batch"]
    _state: Any  # the method's variables, from which `init` goes on


@dataclasses.dataclass(frozen=True)
class Run:
    """The static settings."""

    network: Network
    mixing: str
    mesh: Mesh | None
    max_steps: int
    check_every: int
    history: bool
    progress: bool


@dataclasses.dataclass(frozen=True)
class Nodes:
    """The nodes of one device. Vectors have a first axis of them."""

    terms: tuple[Term, Term]
    data: tuple[Any, Any]
    mix: Callable[[Array], Array]
    run: Run

    def mean(self, values: Array) -> Array:
        """The mean over the nodes of all devices."""
        return total(values.sum(0), self.run.mesh) / self.run.network.num_nodes

    def each(self, term: int, method: str, *arguments: Any) -> Any:
        """Calls a method of the loss (0) or the regularizer (1) for each node."""
        return jax.vmap(getattr(self.terms[term], method))(self.data[term], *arguments)

    def both(self, method: str, x: Array) -> Array:
        """Adds up what a method of the two terms gives for each node."""
        return self.each(0, method, x) + self.each(1, method, x)

    def bend(self, x: Array, v: Array) -> Array:
        """The nodes' mean Hessian at their copies, times one vector."""
        v = jnp.broadcast_to(v, x.shape)
        return self.mean(self.each(0, "_bend", x, v) + self.each(1, "_bend", x, v))

    def prox(self, term: int, z: Array, k: Array, memory: Any) -> Prox:
        """Applies a term's proximal operator at each node."""
        found = self.each(term, "_prox", z, jnp.broadcast_to(k, len(z)), memory)
        return found._replace(distance=found.distance.astype(z.dtype))


class Seen(NamedTuple):
    """Subgradients of both terms at each node, for the stopping test."""

    loss: Prox
    regularizer: Prox


class Method(eqx.Module):
    """An iteration on the nodes' copies."""

    @abc.abstractmethod
    def step_size(self, nodes: Nodes, x: Array, curvature: Array) -> Array:
        """The user's beta or learning rate, or the default."""

    @abc.abstractmethod
    def has_step_size(self) -> bool:
        """Whether the user chose it, for the unknowns in their own units."""

    @abc.abstractmethod
    def rescaled(self, nodes: Nodes, state: Any, factor: Array) -> Any:
        """Returns the state for unknowns that are multiplied by these factors."""

    @abc.abstractmethod
    def stiffness(self, step_size: Array) -> Array:
        """The k of its proximal operators."""

    @abc.abstractmethod
    def start(self, nodes: Nodes, x: Array, step_size: Array) -> Any:
        """Returns the state in which all nodes are at the same x."""

    @abc.abstractmethod
    def step(self, nodes: Nodes, state: Any, step_size: Array) -> tuple[Any, Seen]:
        """Takes one step."""

    @abc.abstractmethod
    def traffic(self) -> tuple[int, int]:
        """The rounds of one step, and the vectors sent in it."""

    def invalid(self) -> Array:
        """Whether a traced setting is out of its range."""
        return jnp.array(False)


def _iterate(
    method: Method,
    nodes: Nodes,
    x: Array,
    warm: Any,
    tolerances: Any,
    status: Array,
    unit: Array,
) -> tuple[Any, tuple[Solution, Array]]:
    """Returns the last state and copies, and what all devices share."""
    run, (rtol, atol), limits = nodes.run, tolerances, jnp.finfo(x.dtype)
    bends = nodes.mean(nodes.both("_curvature", x))
    curvature = jnp.where(bends.any(), bends.mean(), 1)
    # Each unknown is measured by its own curvature, so that its units do not matter.
    units = jnp.sqrt(jnp.where(bends == 0, 1, bends / curvature))
    step_size = method.step_size(nodes, x, curvature).astype(x.dtype)
    state = method.start(nodes, x, step_size)
    if warm is not None:
        checks.same_shapes("init", warm, "this method and problem", state)
        state = jax.tree.map(lambda a, b: a.astype(b.dtype), warm, state)
        state = method.rescaled(nodes, state, 1 / unit)
    status = first_status(
        (~jnp.isfinite(step_size + curvature), Status.NON_FINITE),
        (step_size <= 0, Status.INVALID_INPUT),
        (True, status),
    )

    def spread(vectors: Array) -> Array:
        return jnp.sqrt(nodes.mean((vectors**2).sum(1)))

    least_size = limits.eps * spread(units * x)
    diagonal = bends
    if any(isinstance(term, Proximal) for term in nodes.terms):
        diagonal = hessian_diagonal(lambda v: nodes.bend(x, v), x[0])
    flat = ~(diagonal > 0)
    diagonal = jnp.where(flat, curvature, diagonal)

    def confirmed(f: Prox, g: Prox, mean: Array, wanted: Array) -> Array:
        free = nodes.mean(~nodes.each(1, "_kinks", g.x)) > 0
        copies = jnp.broadcast_to(mean, x.shape)
        # The slopes were taken at the copies. The Hessian moves them to the mean.
        moved = nodes.each(0, "_bend", copies, mean - f.x) + nodes.each(
            1, "_bend", copies, mean - g.x
        )
        return is_accurate(
            lambda v: jnp.where(
                free & ~flat, nodes.bend(copies, free * v), diagonal * v
            ),
            diagonal,
            mean,
            nodes.mean(f.slope + g.slope + moved),
            terms=nodes.mean(abs(f.slope) + abs(g.slope)),
            noise=limits.eps * method.stiffness(step_size) * abs(mean),
            rtol=rtol,
            atol=atol / unit,
            apart=nodes.mean(jnp.maximum(abs(f.x - mean), abs(g.x - mean))),
            wanted=wanted,
        )

    def report(carry: tuple[Any, Seen, Array]) -> Report:
        _, (f, g), stepped = carry
        mean = nodes.mean(g.x)
        share = nodes.mean(nodes.both("_value", jnp.broadcast_to(mean, x.shape)))
        apart = jnp.maximum(spread(units * (f.x - mean)), spread(units * (g.x - mean)))
        apart += spread(jnp.asarray(f.distance + g.distance)[:, None])
        slope = jnp.linalg.norm(nodes.mean(f.slope + g.slope) / units)
        # A subgradient may be k times a difference of points, and has its rounding.
        slope += limits.eps * method.stiffness(step_size) * spread(g.x / units)
        residual = jnp.maximum(apart, slope / curvature)
        # A large x, such as an intercept, must not excuse an error in the value.
        size = spread(units * g.x) + spread(f.slope / units) / curvature + least_size
        size = jnp.fmin(size, jnp.sqrt(2 * abs(share) / curvature) + size / 100)
        # The start has no subgradients, and those of a warm one were for other data.
        residual = jnp.where(stepped, residual, limits.max)
        value = run.network.num_nodes * share
        passed = residual <= atol / unit.min() + rtol * size
        passed = lax.cond(passed, lambda: confirmed(f, g, mean, passed), lambda: passed)
        return Report(
            unit * mean, value, residual, jnp.where(passed, residual, -1), status
        )

    unseen = Prox(state[0], jnp.zeros_like(x), None, jnp.zeros(len(x), x.dtype))

    def step(carry: tuple[Any, Seen, Array]) -> tuple[Any, Seen, Array]:
        state, seen = method.step(nodes, carry[0], step_size)
        seen = Seen(*(found._replace(memory=None) for found in seen))
        return vary_like((state, seen, jnp.array(True)), x)

    found, (state, seen, _) = iterate(
        step,
        report,
        vary_like((state, Seen(unseen, unseen), jnp.array(False)), x),
        max_steps=run.max_steps,
        name=type(method).__name__,
        check_every=run.check_every,
        history=run.history,
        progress=run.progress,
    )
    state = method.rescaled(nodes, state, unit)
    return (state, unit * seen.regularizer.x), (found, step_size)


def _in_like_units(
    method: Method, terms: tuple[Term, Term], count: int, x: Array
) -> tuple[tuple[Term, Term], Array]:
    """Returns the terms for `x / unit`, where one step size serves all, and `unit`."""
    loss, regularizer = terms
    if method.has_step_size() or not (
        isinstance(loss, RowLoss) and isinstance(regularizer, ElasticNet)
    ):
        return terms, jnp.ones_like(x)
    sizes = jnp.sqrt(loss._squares(count, x) + regularizer._weights(x)[1])
    alike = sizes.max() <= _ALIKE * sizes.min(where=sizes > 0, initial=jnp.inf)
    # Powers of 2 change no digit.
    unit = jnp.ldexp(jnp.ones_like(x), -jnp.frexp(sizes)[1])
    unit = jnp.where(alike | ~jnp.isfinite(sizes), 1, unit)
    return (loss._rescaled(unit), regularizer._rescaled(unit)), unit


def _differentiable(
    terms: tuple[Term, Term], count: int, x: Array, valid: Array, k: Array
) -> tuple[Array, Array]:
    """Returns x and the objective there, with the derivatives of the pooled problem."""
    loss, regularizer = terms

    def objective(x: Array) -> Array:
        return loss._total(count, x) + regularizer._total(count, x)

    if not (
        isinstance(loss, RowLoss)
        and loss._smooth
        and isinstance(regularizer, ElasticNet)
    ):
        return refuse_derivative((x, objective(x)), _NO_DERIVATIVE)

    def fixed_point(x: Array) -> Array:
        z = x - jax.grad(loss._total, 1)(count, x) / k
        return x - regularizer._prox(regularizer._weights(x), z, k, None).x

    x = implicit_root(fixed_point, x, valid=valid)
    return x, envelope(objective, x, valid=valid)


@eqx.filter_jit
def _solve(
    method: Method, terms: Any, start: Any, warm: Any, tolerances: Any, run: Run
) -> ConsensusSolution:
    count, (x0, rest) = run.network.num_nodes, start
    x0, unflatten = flatten("x0", x0)
    terms = tuple(t._for(lambda x: eqx.combine(unflatten(x), rest)) for t in terms)
    method, fixed, x0, warm, tolerances = stop_gradient(
        (method, terms, x0, warm, tolerances)
    )
    # Unlike the data, this sees a NaN that a user's function closes over.
    value = stop_gradient(sum(term._total(count, x0) for term in fixed))
    fixed, unit = _in_like_units(method, fixed, count, x0)
    data = tuple(term._split(count, x0) for term in fixed)
    numbers = jax.tree.leaves(eqx.filter((method, x0, warm, tolerances), eqx.is_array))
    numbers += jax.tree.leaves(
        [d for t, d in zip(terms, data, strict=True) if not isinstance(t, Proximal)]
    )
    finite = all_finite(value, numbers)
    invalid = fixed[0]._invalid() | fixed[1]._invalid() | method.invalid()
    status = first_status(
        (~finite, Status.NON_FINITE),
        (invalid | (jnp.stack(tolerances) < 0).any(), Status.INVALID_INPUT),
    )
    mix = mixer(run.network, run.mixing, run.mesh)

    def on_device(own: Any, shared: Any) -> Any:
        (data, x, warm), (method, tolerances, status, unit) = own, shared
        nodes = Nodes(fixed, data, mix, run)
        return stop_gradient(_iterate(method, nodes, x, warm, tolerances, status, unit))

    copies = vary_like(jnp.broadcast_to(x0 / unit, (count, len(x0))), status)
    (state, copies), (found, step_size) = on_devices(
        on_device, run.mesh, (data, copies, warm), (method, tolerances, status, unit)
    )
    curvature = jax.vmap(fixed[0]._curvature)(data[0], copies).sum(0) / unit**2
    valid, k = found.status < Status.NON_FINITE, jnp.where(curvature > 0, curvature, 1)
    x, value = _differentiable(terms, count, found.x, valid, stop_gradient(k))
    rounds, vectors = method.traffic()
    return ConsensusSolution(
        x=eqx.combine(unflatten(x), rest),
        value=value,
        status=found.status,
        steps=found.steps,
        residual=found.residual,
        history=found.history,
        copies=jax.vmap(unflatten)(copies),
        rounds=rounds * found.steps,
        vectors_sent=vectors * found.steps,
        step_size=step_size,
        _state=state,
    )


def solve(
    method: Method,
    loss: Any,
    regularizer: Any,
    network: Any,
    x0: Any,
    *,
    mixing: Any,
    devices: Any,
    init: Any,
    rtol: Any,
    atol: Any,
    max_steps: Any,
    check_every: Any,
    history: Any,
    progress: Any,
) -> ConsensusSolution:
    """Checks the arguments that the methods share, and runs one."""
    regularizer = ElasticNet() if regularizer is None else regularizer
    kinds = "LeastSquares, Logistic, Hinge, ElasticNet or Proximal"
    checks.instance("loss", loss, Term, f"a {kinds}")
    checks.instance("regularizer", regularizer, Term, f"None or a {kinds}")
    checks.instance("network", network, Network, "a Network, such as Network.ring(8)")
    checks.choice("mixing", mixing, ("auto", "dense", "edges"))
    mesh = mesh_of(devices)
    check_even(mesh, network.num_nodes, "nodes")
    if mesh is not None and mixing == "dense":
        raise ValueError("mixing must be 'auto' or 'edges' with devices, got 'dense'.")
    dtype = None
    if isinstance(loss, RowLoss):
        dtype = checks.float_dtype(loss.features, loss.targets)
        x0 = jnp.zeros(loss.features.shape[-1], dtype) if x0 is None else x0
    elif x0 is None:
        raise ValueError("x0 must be given for a loss without features, got None.")
    start = checks.parameters("x0", x0, dtype)
    if init is not None:
        checks.instance("init", init, ConsensusSolution, "an earlier ConsensusSolution")
    run = Run(
        network,
        mixing,
        mesh,
        check_every=checks.count("check_every", check_every, 1),
        **checks.loop_options(max_steps, history, progress),
    )
    tolerances = checks.tolerances(rtol, atol, jax.tree.leaves(start[0])[0].dtype)
    warm = None if init is None else init._state
    return _solve(method, (loss, regularizer), start, warm, tolerances, run)
