"""`control.solve_ocp` with OSQP in place of its own QP solver, and no other change.

OSQP gets sparse matrices, is set up once, is warm-started, and polishes. Each side of
an elastic row has a slack variable.
"""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import osqp
import scipy.sparse
from jax import Array, lax

from jaxopt_suite import control
from jaxopt_suite.control import _stage_qp
from jaxopt_suite.control._stage_algebra import factor, times, transposed_times


def _pattern(rows: np.ndarray, columns: np.ndarray, shape: Any) -> tuple[Any, Any]:
    """Returns a CSC matrix with these entries, and the source of each value."""
    numbers = np.arange(1.0, len(rows) + 1)
    matrix = scipy.sparse.csc_matrix((numbers, (rows, columns)), shape)
    return matrix, matrix.data.astype(int) - 1


class _Host:
    """Keeps one OSQP, and sets it up anew only if an entry that was 0 is not."""

    def __init__(self, eps: float, slack: float, settings: dict[str, Any]) -> None:
        self.eps, self.slack, self.settings = eps, slack, settings
        self.used: Any = False

    def _set_up(self, hessian: Any, dynamics: Any, local: Any, *bounds: Any) -> None:
        lower, upper, penalty = bounds
        (stages, size, _), states = hessian.shape, dynamics.shape[1]
        n, first = stages * size, (stages - 1) * states
        self.kept = np.isfinite(lower) | np.isfinite(upper)
        soft = np.isfinite(penalty)
        sides = [np.flatnonzero(soft & np.isfinite(x)) for x in (upper, lower)]
        self.priced = np.concatenate(sides)
        slacks, count = len(self.priced), int(self.kept.sum())
        place = np.cumsum(self.kept) - 1

        of_p, of_f, of_g = np.split(self.used, np.cumsum([hessian.size, dynamics.size]))
        k, i, j = np.nonzero(of_p.reshape(hessian.shape))
        self.P, order = _pattern(k * size + i, k * size + j, (n + slacks,) * 2)
        self.from_p = np.flatnonzero(of_p)[order]
        k, i, j = np.nonzero(of_f.reshape(dynamics.shape))
        rows, columns = [k * states + i], [k * size + j]
        k, i, j = np.nonzero(of_g.reshape(local.shape))
        rows.append(place[first + k * local.shape[1] + i])
        columns.append(k * size + j)
        k, i = np.divmod(np.arange(first), states)
        rows += [np.arange(first), place[self.priced], count + np.arange(slacks)]
        columns += [(k + 1) * size + i, *[n + np.arange(slacks)] * 2]
        self.constants = np.repeat(
            [-1.0, -1.0, 1.0, 1.0], [first, *map(len, sides), slacks]
        )
        shape = count + slacks, n + slacks
        self.A, self.order = _pattern(np.hstack(rows), np.hstack(columns), shape)
        self.from_a = hessian.size + np.flatnonzero(np.r_[of_f, of_g])
        self.signs = -self.constants[first : first + slacks]
        self.solver: Any = None

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        hessian, dynamics, local, g, lower, upper, penalty, y, accuracy = map(
            np.asarray, arrays
        )
        bounded = (np.isfinite(lower) | np.isfinite(upper))[-local[..., 0].size :]
        local = local * bounded.reshape(*local.shape[:2], 1)
        entries = np.r_[np.triu(hessian).ravel(), dynamics.ravel(), local.ravel()]
        if ((entries != 0) > self.used).any():
            self.used = self.used | (entries != 0)
            self._set_up(hessian, dynamics, local, lower, upper, penalty)
        zeros, price = np.zeros(len(self.priced)), penalty[self.priced]
        vectors = {
            "q": np.r_[g, price],
            "l": np.r_[lower[self.kept], zeros],
            "u": np.r_[upper[self.kept], zeros + np.inf],
        }
        of_p = entries[self.from_p]
        of_a = np.r_[entries[self.from_a], self.constants][self.order]
        if self.solver is None:
            self.P.data, self.A.data = of_p, of_a
            self.solver = osqp.OSQP()
            settings = {"verbose": False, "polishing": True} | self.settings
            self.solver.setup(self.P, A=self.A, **vectors, **settings)
        else:
            self.solver.update(Px=of_p, Ax=of_a, **vectors)
        eps = min(self.eps, self.slack * float(accuracy))
        self.solver.update_settings(eps_abs=eps, eps_rel=eps)
        of_slacks = np.minimum(self.signs * y[self.priced] - price, 0)
        self.solver.warm_start(np.r_[0 * g, zeros], np.r_[y[self.kept], of_slacks])
        found = self.solver.solve(raise_error=False)
        y = np.zeros_like(y)
        y[self.kept] = found.y[: self.kept.sum()]
        answered = np.nan if "infeasible" in found.info.status else 1
        y = np.where(np.isfinite(lower), y, np.maximum(y, 0))
        return answered * found.x[: len(g)], answered * y, np.int32(found.info.iter)


def _solve(
    host: _Host, budget: int, stages: Any, task: Any
) -> tuple[Array, Array, Array]:
    """OSQP needs a Hessian that is semidefinite off the dynamics too.

    Moving the cost-to-go from each stage to the one before gives that, and keeps the
    step.
    """
    count, states, size = stages.dynamics.shape
    identity, impl = jnp.eye(size), stages.impl

    # The cost-to-go of a flatter problem leaves every stage strictly convex.
    def attempt(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        margin = carry[0] / 4
        return margin, factor(impl, stages.hessian - margin * identity, stages.dynamics)

    factors = lax.while_loop(
        lambda carry: jnp.isnan(carry[1][0, -1, -1]) & (carry[0] > 1e-20),
        attempt,
        attempt((jnp.asarray(0.1), None)),
    )[1]
    moved, dynamics = factors[1:, :states, :states], stages.dynamics
    hessian = stages.hessian.at[:-1].add(dynamics.mT @ moved @ dynamics)
    hessian = hessian.at[1:, :states, :states].add(-moved)
    offsets = -stages.split(task.lower)[0]
    pushed = transposed_times(impl, dynamics, times(impl, moved, offsets))
    gradient = stages.gradient.at[: count * size].add(pushed.ravel())
    shapes = gradient, task.y, jnp.int32(0)
    d, y, steps = jax.pure_callback(
        host,
        shapes,
        hessian,
        dynamics,
        stages.local,
        gradient,
        *task[:4],
        task.accuracy,
    )
    costates = times(impl, moved, stages.by_stage(d)[1:, :states])
    return d, y.at[: count * states].add(costates.ravel()), steps


def on_osqp(
    problem_fn: Callable[[Any], dict[str, Any]],
    *,
    eps: float,
    slack: float,
    **settings: Any,
) -> Callable[[Any], control.OCPSolution]:
    """Returns a solver of a batch.

    OSQP's tolerance is `slack` times the one that the SQP asks for, and at most `eps`:
    its polish supplies the rest.
    """
    solve = functools.partial(_solve, _Host(eps, slack, settings))

    def one(scene: Any) -> control.OCPSolution:
        with mock.patch.object(_stage_qp, "solve", solve):
            return control.solve_ocp(**problem_fn(scene))

    return jax.jit(jax.vmap(one))
