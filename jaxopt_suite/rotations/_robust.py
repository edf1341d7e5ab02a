"""Wahba's problem with outliers, by reweighting."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    Report,
    Solution,
    Status,
    checks,
    envelope,
    first_status,
    implicit_root,
    iterate,
)
from jaxopt_suite.rotations import _quaternions as quaternions
from jaxopt_suite.rotations._eigen import Lowest
from jaxopt_suite.rotations._forms import best_rotation
from jaxopt_suite.rotations._pairs import Pairs
from jaxopt_suite.rotations._vectors import by_peak, unit

# Each is a function of (error / scale)^2, with slope 1 at 0.
_LOSSES = {
    "geman_mcclure": lambda u: 1 - 1 / (1 + u),
    "cauchy": jnp.log1p,
    "huber": lambda u: jnp.where(u <= 1, u, 2 * jnp.sqrt(jnp.maximum(u, 1)) - 1),
}
_SHRINK = 1.3


class RobustAlignment(Solution):
    """What `robust_wahba` returns. `x` is the rotation matrix.

    Attributes:
        trust: For each pair, the factor on its weight: 1 for a perfect fit, and near 0
            for an outlier. It is a diagnostic, with a derivative of zero.
        unique: False if the trusted pairs leave the rotation free.
    """

    trust: Array
    unique: Array

    @property
    def matrix(self) -> Array:
        """The same as `x`, by the name that `wahba` gives it."""
        return self.x


class _State(NamedTuple):
    q: Array
    width: Array  # the scale in force, which shrinks to the user's
    target: Lowest  # the solution under the weights at q


def robust_wahba(
    a: ArrayLike,
    b: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    scale: ArrayLike,
    loss: str = "geman_mcclure",
    init: Solution | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 200,
    history: bool = False,
    progress: bool = False,
) -> RobustAlignment:
    """Aligns vectors of which some have the wrong target.

    Minimises `sum(weights * scale^2 * rho(|b - R a|^2 / scale^2))`. Each step solves
    Wahba's problem with every weight multiplied by rho's slope ("Special Unitary
    Parameterized Estimators of Rotation", Chandrasekhar). The scale starts wide enough
    to trust all pairs and shrinks to yours, which avoids most poor minima. `SOLVED`
    means a local minimum. Derivatives are implicit.

    Args:
        a: Vectors, of shape `(n, 3)`.
        b: Their targets.
        weights: Of shape `(n,)`. A row of weight 0 is padding.
        scale: The error `|b - R a|` above which a pair starts to count as wrong. About
            three deviations of the noise is a good choice.
        loss: rho: "geman_mcclure" ignores far outliers, "cauchy" nearly does, and
            "huber" only bounds their pull.
        init: An earlier solution to start from, at your scale.
        rtol: The angle by which one more step may still turn R, in radians.
        atol: Is added to `rtol`, as an angle has no other unit.
        max_steps: The step limit.
        history: Whether to record the value and that angle.
        progress: Whether to show a bar.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import rotations
        >>> a = np.random.default_rng(0).normal(size=(6, 3))
        >>> b = np.vstack([a[:5], -a[5]])
        >>> found = rotations.robust_wahba(a, b, scale=0.05).check()
        >>> found.trust.round().tolist()
        [1.0, 1.0, 1.0, 1.0, 1.0, 0.0]
    """
    pairs = Pairs.checked(a, b, weights)
    dtype = pairs.a.dtype
    checks.choice("loss", loss, tuple(_LOSSES))
    start = None
    if init is not None:
        checks.instance("init", init, Solution, "an earlier solution")
        checks.shape("init.x", init.x, 3, 3)
        start = jnp.asarray(init.x, dtype)
    rtol = float(jnp.finfo(dtype).eps) ** 0.75 if rtol is None else rtol
    return _solve(
        pairs,
        jnp.asarray(checks.scalar("scale", scale, ends="()"), dtype),
        start,
        checks.tolerances(rtol, atol, dtype),
        loss=loss,
        **checks.loop_options(max_steps, history, progress),
    )


def _relative_errors(pairs: Pairs, matrix: Array, scale: Array) -> Array:
    return Pairs(pairs.a / scale, pairs.b / scale, pairs.weights).squared_errors(matrix)


@functools.partial(
    jax.jit, static_argnames=("loss", "max_steps", "history", "progress")
)
def _solve(
    given: Pairs,
    given_scale: Array,
    start: Array | None,
    tolerances: tuple[Array, Array],
    *,
    loss: str,
    max_steps: int,
    history: bool,
    progress: bool,
) -> RobustAlignment:
    rho, eps = _LOSSES[loss], jnp.finfo(given_scale.dtype).eps
    negative = (given.weights < 0).any() | (given_scale <= 0)
    given = given.cleaned()
    pairs, scale, start = lax.stop_gradient((given, given_scale, start))

    def value(pairs: Pairs, matrix: Array, scale: Array) -> Array:
        errors = _relative_errors(pairs, matrix, scale)
        return scale**2 * (pairs.weights * rho(errors)).sum()

    def trust(pairs: Pairs, q: Array, width: Array) -> Array:
        errors = _relative_errors(pairs, quaternions.to_matrix(q), width)
        return jax.jvp(rho, (errors,), (jnp.ones_like(errors),))[1]

    def reweighted(pairs: Pairs, q: Array, width: Array) -> Lowest:
        weights = by_peak(pairs.weights) * by_peak(trust(pairs, q, width))
        return best_rotation(pairs._replace(weights=weights))[0]

    def at(q: Array, width: Array) -> _State:
        return _State(q, width, reweighted(pairs, q, width))

    def step(state: _State) -> _State:
        return at(state.target.vector, jnp.maximum(scale, state.width / _SHRINK))

    def report(state: _State) -> Report:
        q, width, target = state
        along = target.vector * (target.vector * q).sum() + (target.free * q).sum(1)
        rounding = jnp.where(target.unique, 8 * eps / target.gap, 0)
        return Report(
            q,
            value(pairs, quaternions.to_matrix(q), scale),
            2 * jnp.linalg.norm(q - along),
            jnp.where(width > scale, -1, sum(tolerances) + rounding),
            first_status((negative, Status.INVALID_INPUT)),
        )

    if start is None:
        reach = jnp.linalg.norm(pairs.a, axis=1) + jnp.linalg.norm(pairs.b, axis=1)
        widest = 2 * jnp.where(pairs.weights > 0, reach, 0).max(initial=0)
        first = at(jnp.eye(4, dtype=scale.dtype)[3], jnp.maximum(scale, widest))
    else:
        first = at(quaternions.from_matrix(start), scale)
    found, _ = iterate(
        step,
        report,
        first,
        max_steps=max_steps,
        name="robust_wahba",
        best_by="value",
        history=history,
        progress=progress,
    )
    valid = (found.status != Status.NON_FINITE) & ~negative
    unique = valid & at(found.x, scale).target.unique

    def turned(turn: Array) -> Array:
        small = unit(jnp.pad(turn, (0, 1), constant_values=1))
        return quaternions.multiply(small, found.x)

    def objective(turn: Array) -> Array:
        return value(given, quaternions.to_matrix(turned(turn)), given_scale)

    def next_turn(turn: Array) -> Array:
        # Unlike the gradient, a step is as well scaled for any lengths and weights.
        q = turned(turn)
        target = reweighted(given, q, given_scale).vector
        rest = quaternions.multiply(target, quaternions.inverse(q))
        return jnp.where(unique, rest[:3], turn)  # a free rotation is held still

    turn = jnp.where(valid, 0 * found.x[:3], 0)  # batched and sharded as the root is
    turn = implicit_root(next_turn, turn, valid=unique)
    return RobustAlignment(
        quaternions.to_matrix(turned(turn)),
        envelope(objective, turn, valid=valid),
        found.status,
        found.steps,
        found.residual,
        found.history,
        trust(pairs, found.x, scale),
        unique,
    )
