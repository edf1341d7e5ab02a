"""What the decentralized methods share: the nodes, the stopping test and the result."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree

from jaxopt_suite._core import (
    Method,
    Optimality,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    cond,
    first_status,
    flatten,
    grad,
    settings,
)
from jaxopt_suite._numerics import all_finite
from jaxopt_suite.distributed._accuracy import hessian_diagonal, is_accurate
from jaxopt_suite.distributed._ds_admm._network import Network, mixer
from jaxopt_suite.distributed._ds_admm._terms import (
    ElasticNet,
    Prox,
    Proximal,
    RowLoss,
    Term,
)
from jaxopt_suite.distributed._nodes import check_even, mesh_of, on_devices, total

# Features whose sizes differ by more than this factor are rescaled.
_WIDEST_FEATURES = 10


class ConsensusSolution(Solution):
    """What the decentralized methods return. `x` is the mean of the nodes' copies.

    `residual` is the larger of the copies' distance from x, and of the nodes' mean
    subgradient over their mean curvature. Unknowns are weighted by their curvatures.

    Attributes:
        copies: Each node's last x, with a first axis of nodes.
        rounds: The rounds of communication. The stopping test is not counted.
        vectors_sent: How many vectors of x's size each node sent to each neighbour.
        step_size: The beta or the learning rate that was used.
    """

    copies: PyTree[Array]
    rounds: Int[Array, "*batch"]
    vectors_sent: Int[Array, "*batch"]
    step_size: Float[Array, "*batch"]
    _state: Any  # the method's variables, from which `init` goes on


class LocalTerm(NamedTuple):
    """A term with the data of one device's nodes. Vectors have a first axis of them."""

    term: Term
    data: Any

    def each(self, fn: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `fn(data, *arguments)` for each node."""
        return jax.vmap(fn)(self.data, *arguments)

    def value(self, x: Array) -> Array:
        return self.each(self.term._value, x)

    def gradient(self, x: Array) -> Array:
        return self.each(self.term._gradient, x)

    def curvature(self, x: Array) -> Array:
        return self.each(self.term._curvature, x)

    def hessian_product(self, x: Array, v: Array) -> Array:
        return self.each(self.term._hessian_product, x, jnp.broadcast_to(v, x.shape))

    def first_memory(self, x: Array) -> Any:
        return self.each(self.term._memory, x)

    def prox(self, z: Array, k: Array, memory: Any) -> Prox:
        found = self.each(self.term._prox, z, jnp.broadcast_to(k, len(z)), memory)
        return found._replace(distance=found.distance.astype(z.dtype))


class Nodes(Problem):
    """One device's part of the problem, in the unknowns `x / unit`."""

    loss: LocalTerm
    regularizer: LocalTerm
    x0: Array  # a copy for each node
    unit: Array
    status: Array  # of the input
    mix: Callable[[Array], Array]  # the product with W
    network: Network
    mesh: Mesh | None

    @property
    def dtype(self) -> np.dtype:
        return self.x0.dtype

    def mean(self, values: Array) -> Array:
        """The mean over the nodes of all devices."""
        return total(values.sum(0), self.mesh) / self.network.num_nodes

    def rms_norm(self, vectors: Array) -> Array:
        """The root mean square of the nodes' norms."""
        return jnp.sqrt(self.mean((vectors**2).sum(1)))

    def value(self, x: Array) -> Array:
        """The mean of the nodes' objectives at one point."""
        x = jnp.broadcast_to(x, self.x0.shape)
        return self.mean(self.loss.value(x) + self.regularizer.value(x))

    def curvatures(self) -> Array:
        """A typical second derivative of the mean objective, for each unknown."""
        x = self.x0
        return self.mean(self.loss.curvature(x) + self.regularizer.curvature(x))

    def hessian_product(self, x: Array, v: Array) -> Array:
        """The nodes' mean Hessian at their copies, times one vector."""
        return self.mean(
            self.loss.hessian_product(x, v) + self.regularizer.hessian_product(x, v)
        )


class Consensus(Problem):
    """The arguments that the decentralized methods share."""

    loss: Term
    regularizer: Term
    network: Network
    mixing: str
    mesh: Mesh | None
    unknowns: Any
    rest: Any

    def __init__(
        self,
        loss: Any,
        regularizer: Any,
        network: Any,
        x0: Any,
        mixing: Any,
        devices: Any,
    ) -> None:
        regularizer = ElasticNet() if regularizer is None else regularizer
        kinds = "LeastSquares, Logistic, Hinge, ElasticNet or Proximal"
        checks.instance("loss", loss, Term, f"a {kinds}")
        checks.instance("regularizer", regularizer, Term, f"None or a {kinds}")
        checks.instance(
            "network", network, Network, "a Network, such as Network.ring(8)"
        )
        checks.choice("mixing", mixing, ("auto", "dense", "edges"))
        mesh = mesh_of(devices)
        check_even(mesh, network.num_nodes, "nodes")
        if mesh is not None and mixing == "dense":
            raise ValueError(
                "mixing must be 'auto' or 'edges' with devices, got 'dense'."
            )
        dtype = None
        if isinstance(loss, RowLoss):
            dtype = checks.float_dtype(loss.features, loss.targets)
            x0 = jnp.zeros(loss.features.shape[-1], dtype) if x0 is None else x0
        elif x0 is None:
            raise ValueError("x0 must be given for a loss without features, got None.")
        self.loss, self.regularizer = loss, regularizer
        self.network, self.mixing, self.mesh = network, mixing, mesh
        self.unknowns, self.rest = checks.parameters("x0", x0, dtype)

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves(self.unknowns)[0].dtype

    def whole(self, x: Array) -> Any:
        return eqx.combine(flatten("x0", self.unknowns)[1](x), self.rest)

    def __call__(self, x: Array) -> Array:
        terms, count = (self.loss, self.regularizer), self.network.num_nodes
        return jnp.add(*(term._for(self.whole)._total(count, x) for term in terms))

    def _in_like_units(self, x: Array, rescale: bool) -> tuple[list[Term], Array]:
        """Returns the terms for `x / unit`, where one step size serves all."""
        loss, regularizer = self.loss, self.regularizer
        if not (
            rescale
            and isinstance(loss, RowLoss)
            and isinstance(regularizer, ElasticNet)
        ):
            terms = [loss._for(self.whole), regularizer._for(self.whole)]
            return terms, jnp.ones_like(x)
        _, l2 = regularizer._weights(x)
        sizes = jnp.sqrt(loss._squares(self.network.num_nodes, x) + l2)
        alike = sizes.max() <= _WIDEST_FEATURES * sizes.min(
            where=sizes > 0, initial=jnp.inf
        )
        # Powers of 2 change no digit.
        unit = jnp.ldexp(jnp.ones_like(x), -jnp.frexp(sizes)[1])
        unit = jnp.where(alike | ~jnp.isfinite(sizes), 1, unit)
        return [loss._rescaled(unit), regularizer._rescaled(unit)], unit

    def run(self, loop_fn: Callable[..., Any], method: Any, init: Any) -> Any:
        """Runs on each device's nodes. The state returned is the loss's curvature."""
        count, (x0, unflatten) = self.network.num_nodes, flatten("x0", self.unknowns)
        (loss, regularizer), unit = self._in_like_units(
            x0, method.given_step_size() is None
        )
        terms = [
            LocalTerm(term, term._split(count, x0)) for term in (loss, regularizer)
        ]
        warm = None if init is None else init._state
        # The value shows a NaN that a user's function closes over.
        numbers = [own.data for own in terms if not isinstance(own.term, Proximal)]
        status = first_status(
            (~all_finite(self(x0), x0, warm, numbers), Status.NON_FINITE),
            (loss._invalid() | regularizer._invalid(), Status.INVALID_INPUT),
        )
        mix = mixer(self.network, self.mixing, self.mesh)

        def on_device(own: Any, shared: Any) -> Any:
            (data, copies, warm), (method, unit, status) = own, shared
            f, g = map(LocalTerm, (loss, regularizer), data)
            nodes = Nodes(f, g, copies, unit, status, mix, self.network, self.mesh)
            found, _, fields = loop_fn(method, nodes, warm)
            return (fields.pop("copies"), fields.pop("_state")), (found, fields)

        own = (
            [x.data for x in terms],
            jnp.broadcast_to(x0 / unit, (count, len(x0))),
            warm,
        )
        (copies, state), (found, fields) = on_devices(
            on_device, self.mesh, own, (method, unit, status)
        )
        fields |= {
            "value": self(found.x),
            "copies": jax.vmap(unflatten)(copies),
            "_state": state,
        }
        return found, terms[0].curvature(copies).sum(0) / unit**2, fields


class Setup(NamedTuple):
    """The nodes, and the scales of the stopping test."""

    nodes: Nodes
    step_size: Array
    curvature: Array  # the mean over nodes and unknowns
    weights: Array  # of the unknowns in a norm: the roots of their relative curvatures
    diagonal: Array  # of the Hessian


class Iterate(NamedTuple):
    """A method's variables, with the proximal points and subgradients of its step."""

    variables: Any
    loss: Prox
    regularizer: Prox
    stepped: Array

    @classmethod
    def of(cls, variables: Any, f: Prox, g: Prox) -> Self:
        """Returns the iterate after a step."""
        return cls(
            variables, f._replace(memory=None), g._replace(memory=None), jnp.array(True)
        )


class Decentralized(Method):
    """All of a decentralized method but its step."""

    solution = resumes = ConsensusSolution

    rtol: settings.Real = settings.rtol()
    atol: settings.Real = settings.atol()

    @abc.abstractmethod
    def given_step_size(self) -> Array | None:
        """The user's beta or learning rate, which is for the unknowns' own units."""

    @abc.abstractmethod
    def default_step_size(self, nodes: Nodes, curvature: Array) -> Array: ...

    @abc.abstractmethod
    def prox_weight(self, step_size: Array) -> Array:
        """The k of its proximal operators."""

    @abc.abstractmethod
    def first_variables(self, nodes: Nodes) -> Any:
        """Returns those with all nodes at the start. Their `x` is the copies."""

    @abc.abstractmethod
    def rescaled(self, nodes: Nodes, variables: Any, factor: Array) -> Any:
        """Returns the variables for unknowns that are multiplied by these factors."""

    @abc.abstractmethod
    def traffic(self) -> tuple[int, int]:
        """The rounds of one step, and the vectors sent in it."""

    def prepare(self, problem: Nodes, x: None) -> Setup:
        diagonal = own = problem.curvatures()
        curvature = jnp.where(own.any(), own.mean(), 1)
        weights = jnp.sqrt(jnp.where(own == 0, 1, own / curvature))
        if any(
            isinstance(x.term, Proximal) for x in (problem.loss, problem.regularizer)
        ):
            hessian_fn = functools.partial(problem.hessian_product, problem.x0)
            diagonal = hessian_diagonal(hessian_fn, problem.x0[0])
        if (step_size := self.given_step_size()) is None:
            step_size = self.default_step_size(problem, curvature).astype(problem.dtype)
        return Setup(problem, step_size, curvature, weights, diagonal)

    def init(self, problem: Setup, x: None, warm: Any) -> Iterate:
        nodes = problem.nodes
        variables = self.first_variables(nodes)
        if warm is not None:
            checks.same_shapes("init", warm, "this method and problem", variables)
            variables = self.rescaled(nodes, warm, 1 / nodes.unit)
        copies, distance = variables.x, jnp.zeros(len(nodes.x0), nodes.dtype)
        unknown = Prox(copies, jnp.zeros_like(copies), None, distance)
        return Iterate(variables, unknown, unknown, jnp.array(False))

    def report(self, problem: Setup, state: Iterate) -> Report:
        nodes, curvature, weights = problem.nodes, problem.curvature, problem.weights
        f, g = state.loss, state.regularizer
        norm, limits = nodes.rms_norm, jnp.finfo(nodes.dtype)
        mean = nodes.mean(g.x)
        value = nodes.value(mean)
        disagreement = jnp.maximum(
            norm(weights * (f.x - mean)), norm(weights * (g.x - mean))
        )
        disagreement += norm(jnp.asarray(f.distance + g.distance)[:, None])
        slope = jnp.linalg.norm(nodes.mean(f.subgradient + g.subgradient) / weights)
        # A subgradient may be k times a difference of points, and has its rounding.
        slope += limits.eps * self.prox_weight(problem.step_size) * norm(g.x / weights)
        residual = jnp.maximum(disagreement, slope / curvature)
        size = norm(weights * g.x) + norm(f.subgradient / weights) / curvature
        size += limits.eps * norm(weights * nodes.x0)
        # A large x, such as an intercept, must not excuse an error in the value.
        size = jnp.fmin(size, jnp.sqrt(2 * abs(value) / curvature) + size / 100)
        # The start has no subgradients, and those of a warm one were for other data.
        residual = jnp.where(state.stepped, residual, limits.max)
        passed = residual <= self.atol / nodes.unit.min() + self.rtol * size
        solved = cond(
            passed,
            lambda: self._confirmed(problem, state, mean, passed),
            lambda: passed,
        )
        status = first_status(
            (~jnp.isfinite(problem.step_size + curvature), Status.NON_FINITE),
            (problem.step_size <= 0, Status.INVALID_INPUT),
            (True, nodes.status),
        )
        return Report(
            nodes.unit * mean, nodes.network.num_nodes * value, residual, solved, status
        )

    def _confirmed(
        self, problem: Setup, state: Iterate, mean: Array, wanted: Array
    ) -> Array:
        """Applies the entrywise test to the mean of the copies."""
        nodes, f, g = problem.nodes, state.loss, state.regularizer
        loss, regularizer, curved = nodes.loss, nodes.regularizer, problem.diagonal > 0
        diagonal = jnp.where(curved, problem.diagonal, problem.curvature)
        smooth = ~regularizer.each(regularizer.term._kinks, g.x)
        free = nodes.mean(smooth.astype(g.x.dtype)) > 0
        copies = jnp.broadcast_to(mean, g.x.shape)
        # The subgradients were taken at the copies. The Hessian moves them to the mean.
        change = loss.hessian_product(copies, mean - f.x)
        change += regularizer.hessian_product(copies, mean - g.x)
        k = self.prox_weight(problem.step_size)
        return is_accurate(
            lambda v: jnp.where(
                free & curved, nodes.hessian_product(copies, free * v), diagonal * v
            ),
            diagonal,
            mean,
            nodes.mean(f.subgradient + g.subgradient + change),
            terms=nodes.mean(abs(f.subgradient) + abs(g.subgradient)),
            noise=jnp.finfo(mean.dtype).eps * k * abs(mean),
            rtol=self.rtol,
            atol=self.atol / nodes.unit,
            disagreement=nodes.mean(jnp.maximum(abs(f.x - mean), abs(g.x - mean))),
            wanted=wanted,
        )

    def fields(self, problem: Setup, found: Solution, state: Iterate) -> dict[str, Any]:
        nodes, (rounds, vectors) = problem.nodes, self.traffic()
        return {
            "copies": nodes.unit * state.regularizer.x,
            "rounds": rounds * found.steps,
            "vectors_sent": vectors * found.steps,
            "step_size": problem.step_size,
            "_state": self.rescaled(nodes, state.variables, nodes.unit),
        }

    def refusal(self, problem: Consensus) -> str | None:
        smooth = isinstance(problem.loss, RowLoss) and problem.loss._smooth
        if smooth and isinstance(problem.regularizer, ElasticNet):
            return None
        return (
            "A decentralized solution has derivatives only for LeastSquares or "
            "Logistic with an ElasticNet or no regularizer. Apply "
            "jax.lax.stop_gradient to the inputs."
        )

    def optimality(
        self, problem: Consensus, found: Solution, state: Array
    ) -> Optimality:
        """The solution is a fixed point of the pooled proximal gradient step."""
        k, regularizer = jnp.where(state > 0, state, 1), problem.regularizer
        assert isinstance(regularizer, ElasticNet)
        loss_fn = functools.partial(problem.loss._total, problem.network.num_nodes)

        def fixed_point(x: Array) -> Array:
            z = x - grad(loss_fn)(x) / k
            return x - regularizer._prox(regularizer._weights(x), z, k, None).x

        return Optimality(found.x, problem, fixed_point)
