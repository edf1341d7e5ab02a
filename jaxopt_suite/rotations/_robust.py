"""Wahba's problem with outliers, by iteratively reweighted least squares.

A step solves Wahba's problem with the weights w rho'(|b - R a|^2 / width^2), and
shrinks the width towards the user's scale. That is `Reweighting.step`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    Method,
    Optimality,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    is_valid,
    jvp,
    settings,
    solve,
)
from jaxopt_suite.rotations import _quaternions as quaternions
from jaxopt_suite.rotations._eigen import Lowest
from jaxopt_suite.rotations._method import Pairs, best_rotation
from jaxopt_suite.rotations._vectors import by_peak, unit

# Each is a function of (error / scale)^2, with slope 1 at 0.
_LOSSES = {
    "geman_mcclure": lambda u: 1 - 1 / (1 + u),
    "cauchy": jnp.log1p,
    "huber": lambda u: jnp.where(u <= 1, u, 2 * jnp.sqrt(jnp.maximum(u, 1)) - 1),
}
# What a step divides the width by. Too fast a fall loses the best minimum.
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
    width: Array  # the current scale, which shrinks to the user's
    target: Lowest  # the solution under the weights at q


class _Matches(Problem):
    pairs: Pairs


class Reweighting(Method):
    """The method. Its settings are the arguments of `robust_wahba`."""

    name, best_by = "robust_wahba", "value"
    solution = RobustAlignment

    scale: settings.Real = settings.positive()
    loss: str = settings.choice(*_LOSSES)
    rtol: settings.Real = settings.rtol(lambda eps: eps**0.75)
    atol: settings.Real = settings.atol()

    def step(self, problem: Pairs, state: _State) -> _State:
        q, width = state.target.vector, jnp.maximum(self.scale, state.width / _SHRINK)
        return _State(q, width, self._reweighted(problem, q, width))

    def _reweighted(self, pairs: Pairs, q: Array, width: Array) -> Lowest:
        weights = by_peak(pairs.weights) * by_peak(self._trust(pairs, q, width))
        return best_rotation(pairs._replace(weights=weights))[0]

    def _trust(self, pairs: Pairs, q: Array, width: Array) -> Array:
        errors = _relative_errors(pairs, q, width)
        return jvp(_LOSSES[self.loss], errors, jnp.ones_like(errors))[1]

    def _value(self, pairs: Pairs, q: Array) -> Array:
        losses = _LOSSES[self.loss](_relative_errors(pairs, q, self.scale))
        return self.scale**2 * (pairs.weights * losses).sum()

    def prepare(self, problem: _Matches, x: None) -> Pairs:
        # The signs stay, as `report` tells a negative weight from a NaN.
        return problem.pairs.cleaned()._replace(weights=problem.pairs.weights)

    def init(self, problem: Pairs, x: None, warm: Solution | None) -> _State:
        if warm is None:
            a, b, weights = problem
            errors = jnp.linalg.norm(a, axis=1) + jnp.linalg.norm(b, axis=1)  # at most
            widest = 2 * jnp.where(weights > 0, errors, 0).max(initial=0)
            q, width = jnp.eye(4, dtype=a.dtype)[3], jnp.maximum(self.scale, widest)
        else:
            checks.shape("init.x", warm.x, 3, 3)
            q = quaternions.from_matrix(jnp.asarray(warm.x, self.scale.dtype))
            width = self.scale
        return _State(q, width, self._reweighted(problem, q, width))

    def report(self, problem: Pairs, state: _State) -> Report:
        q, width, target = state
        along = target.vector * (target.vector * q).sum() + (target.free * q).sum(1)
        angle = 2 * jnp.linalg.norm(q - along)
        rounding = jnp.where(target.unique, 8 * jnp.finfo(q.dtype).eps / target.gap, 0)
        solved = (width <= self.scale) & (angle <= self.rtol + self.atol + rounding)
        negative = (problem.weights < 0).any()
        value = jnp.where(negative, jnp.nan, self._value(problem, q))
        return Report(
            q, value, angle, solved, first_status((negative, Status.INVALID_INPUT))
        )

    def fields(self, problem: Pairs, found: Solution, state: _State) -> dict[str, Any]:
        unique = self._reweighted(problem, found.x, self.scale).unique
        trust = self._trust(problem, found.x, self.scale)
        return {"trust": trust, "unique": is_valid(found.status) & unique}

    def optimality(self, problem: _Matches, found: Any, state: _State) -> Optimality:
        """The solution is a fixed point of the step, in a chart of small rotations."""
        pairs = problem.pairs.cleaned()

        def rotated(u: Array) -> Array:
            small = unit(jnp.pad(u, (0, 1), constant_values=1))
            return quaternions.multiply(small, found.x)

        def next_step(u: Array) -> Array:
            # Unlike the gradient, a step is as well scaled for any lengths and weights.
            q = rotated(u)
            target = self._reweighted(pairs, q, self.scale).vector
            rest = quaternions.multiply(target, quaternions.inverse(q))
            return jnp.where(found.unique, rest[:3], u)  # a free rotation stays fixed

        # Batched and sharded as the root is.
        zero = jnp.where(is_valid(found.status), 0 * found.x[:3], 0)
        return Optimality(
            zero,
            lambda u: self._value(pairs, rotated(u)),
            next_step,
            lambda u: {"x": quaternions.to_matrix(rotated(u))},
            unique=found.unique,
        )


def _relative_errors(pairs: Pairs, q: Array, scale: Array) -> Array:
    scaled = Pairs(pairs.a / scale, pairs.b / scale, pairs.weights)
    return scaled.squared_errors(quaternions.to_matrix(q))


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
            "huber" only bounds their influence.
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
    problem = _Matches(Pairs.checked(a, b, weights))
    reweighting = Reweighting(scale, loss, rtol, atol)
    return solve(reweighting, problem, init, max_steps, history, progress)
