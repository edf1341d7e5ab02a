import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jaxopt_suite import Status
from jaxopt_suite._core import (
    RUNNING,
    Report,
    first_status,
    repeat,
    while_loop,
)
from jaxopt_suite._core._loop import iterate
from tests.core.newton import newton
from tests.support import two_devices


def replay(residuals, tolerance=0.5, stop_at=-1, reason=RUNNING, **options):
    """Runs a solver whose x is its step count, and whose residuals are given."""
    residuals = jnp.asarray(residuals, float)

    def report(i):
        status = first_status((i == stop_at, reason))
        converged = None if tolerance is None else residuals[i] <= tolerance
        return Report(i, -residuals[i], residuals[i], converged, status)

    options = {"max_steps": len(residuals) - 1, "name": "replay"} | options
    start = 0 * residuals[0].astype(int)
    return iterate(lambda i: i + 1, report, start, **options)[0]


@pytest.mark.parametrize(
    ("residuals", "options", "status", "x", "steps"),
    [
        ([3, 2, 0.5, 0], {}, Status.SOLVED, 2, 2),
        ([0, 2], {}, Status.SOLVED, 0, 0),
        ([3], {}, Status.MAX_STEPS, 0, 0),
        ([3, 1, 4, 2], {}, Status.MAX_STEPS, 1, 3),
        ([3, 1, 4, 2], {"best_by": "value"}, Status.MAX_STEPS, 2, 3),
        ([3, 1, 0], {"tolerance": None}, Status.FINISHED, 2, 2),
        ([3, 1, np.nan, 0], {}, Status.NON_FINITE, 1, 2),
        ([3, 1, 1, 0], {"stop_at": 2, "reason": Status.STALLED}, Status.STALLED, 2, 2),
        ([3, 0], {"stop_at": 1, "reason": Status.STALLED}, Status.SOLVED, 1, 1),
        ([3, 0], {"stop_at": 1, "reason": Status.NON_CONVEX}, Status.NON_CONVEX, 1, 1),
        ([3, 0, 2, 0, 1, 0], {"check_every": 2}, Status.SOLVED, 5, 5),
    ],
)
def test_stopping_and_the_iterate_returned(residuals, options, status, x, steps):
    solution = replay(residuals, **options)
    assert (solution.status, solution.x, solution.steps) == (status, x, steps)
    assert solution.residual == residuals[x]


def test_history_between_checks():
    history = replay([9, 8, 7, 6, 0, 4, 3], check_every=2, history=True).history
    np.testing.assert_array_equal(history.residual, [7, 7, 0, 0, np.nan, np.nan])


def test_a_batch_over_devices_shows_one_bar(capfd):
    residuals = jnp.array([[3.0, 2, 0, 0], [3, 0, 0, 0]] * 2)
    spec = PartitionSpec("devices")
    solve = jax.vmap(lambda residuals: replay(residuals, progress=True))
    solution = jax.jit(
        jax.shard_map(solve, mesh=two_devices(), in_specs=spec, out_specs=spec)
    )(residuals)
    assert solution.steps.tolist() == [2, 1, 2, 1]
    jax.effects_barrier()
    shown = capfd.readouterr().err
    assert shown.count("\n") == 1
    assert "2/2" in shown


def test_an_inner_loop_stops_on_each_device_by_its_own_data_or_the_limit():
    def run(goal):
        one = jnp.ones(())
        doubled = while_loop(lambda x: x < goal[0], lambda x: 2 * x, one, max_steps=4)
        return jnp.stack([doubled, repeat(3, lambda x: x + goal[0], one)])

    mesh = two_devices()
    spec = PartitionSpec(*mesh.axis_names)
    sharded = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec))
    assert sharded(np.float32([3, 100])).tolist() == [4, 10, 16, 301]


def test_a_step_limit_beyond_32_bits_is_no_limit_and_has_no_history():
    def solve(**settings):
        return newton(lambda x: jnp.cosh(x - 1), 0.0, max_steps=10**10, **settings)

    assert solve().success
    assert solve(progress=True).success
    with pytest.raises(ValueError, match="max_steps"):
        solve(history=True)
