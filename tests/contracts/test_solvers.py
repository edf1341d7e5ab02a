"""The S rows."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxopt_suite import Status
from tests.contracts.cases import Solver, float_arguments, poisoned, row
from tests.support import assert_close, count_compilations, stack, take


def sensitive(case):
    return case.sensitive or float_arguments(case.sample(0))


@row("S1", Solver)
def test_s1_solved_means_optimal(case):
    for seed in range(4):
        data = case.sample(seed)
        solution = case(data)
        assert solution.status == Status.SOLVED
        assert case.is_optimal(data, solution)
        early = case(data, max_steps=1)
        assert early.status != Status.SOLVED or case.is_optimal(data, early)


@row("S2", Solver)
def test_s2_the_scale_of_the_objective_changes_nothing(case):
    data = case.sample(0)
    expected = case(data).check()
    # Powers of two near 1e6 and 1e-6 keep the rounding, and so a heuristic's path.
    exact = "S1" in case.exempt
    for factor in (2.0**20, 2.0**-20) if exact else (1e6, 1e-6):
        found = case(case.rescaled(data, factor))
        assert found.status == expected.status
        assert_close(found.x, expected.x, 100 * case.tolerance)


@row("S3", Solver)
def test_s3_non_finite_input_stops_at_once(case):
    data = case.sample(0)
    for name in set(sensitive(case)) - set(case.settings):
        for value in (np.nan,) if name in case.bounds else (np.nan, np.inf):
            found = take(case.batched(stack(data, poisoned(data, name, value))), 1)
            assert (found.status, found.steps) == (Status.NON_FINITE, 0), (name, value)


@row("S3", Solver)
def test_s3_running_out_of_steps_returns_a_finite_point(case):
    solution = case(case.sample(0), max_steps=1)
    assert solution.status != Status.NON_FINITE
    chex.assert_tree_all_finite((solution.x, solution.value))


@row("S1", Solver, lambda case: case.name.startswith(("solvers.", "control.")))
def test_a_new_step_limit_compiles_nothing(case):
    case(case.sample(0), max_steps=1)
    with count_compilations() as compilations:
        case(case.sample(0), max_steps=2)
    assert not compilations


@row("S4", Solver)
def test_s4_s5_a_failed_element_adds_nothing_to_a_masked_loss(case):
    good = case.sample(0)
    zero = {name: jax.tree.map(jnp.zeros_like, good[name]) for name in case.wrt}

    @jax.jit
    @jax.value_and_grad
    def total(shift, batch):
        def one(data):
            moved = {k: jax.tree.map(jnp.add, data[k], shift[k]) for k in shift}
            solution = case(data | moved)
            return jnp.where(solution.success, case.loss(solution), 0)

        return jax.vmap(one)(batch).sum()

    half = jax.tree.map(lambda x: x / 2, total(zero, stack(good, good)))
    assert np.any(ravel_pytree(half[1])[0])
    for name in sensitive(case):
        found = total(zero, stack(good, poisoned(good, name, np.nan)))
        assert_close(found, half, 10 * case.tolerance)


@row("S6", Solver)
@pytest.mark.usefixtures("x64")
def test_s6_derivatives_match_differences_to_second_order(case):
    data = case.sample(0, np.float64)
    point, unravel = ravel_pytree({name: data[name] for name in case.wrt})
    direction = np.random.default_rng(0).normal(size=point.shape)

    def objective(point):
        # Inside a scan, whose reverse pass drops a derivative rule that is not kept.
        points = jnp.stack([point, point])
        return jax.lax.map(lambda x: case.objective(unravel(x), data), points).sum()

    @jax.jit
    def derivatives(point):
        return jax.jvp(jax.value_and_grad(objective), (point,), (direction,))

    (_, gradient), (slope, curvature) = derivatives(point)
    step = 1e-5
    (above, rising), _ = derivatives(point + step * direction)
    (below, falling), _ = derivatives(point - step * direction)
    assert slope != 0
    assert_close(gradient @ direction, slope, 1e-6)
    assert_close((above - below) / (2 * step), slope, 1e-3)
    scale = max(np.abs(curvature).max(), np.abs(gradient).max())
    np.testing.assert_allclose(
        (rising - falling) / (2 * step), curvature, 0, 1e-3 * scale
    )


@row("S7", Solver)
def test_s7_a_warm_start_from_the_solution_ends_soon(case):
    data = case.sample(0)
    solution = case(data).check()
    again = case(data, init=solution).check()
    assert again.steps <= case.warm_steps
    assert_close(again.x, solution.x, 100 * case.tolerance)


@row("S7", Solver)
def test_s7_history_and_progress_under_jit(case, capfd):
    solve = jax.jit(lambda data: case(data, max_steps=40, history=True, progress=True))
    solution = solve(case.sample(0))
    jax.effects_barrier()
    steps = int(solution.steps)
    assert f"{steps}/{steps}" in capfd.readouterr().err
    for trace in solution.history:
        assert trace.shape == (40,)
        assert np.isnan(trace[steps:]).all()
        assert not np.isnan(trace[:steps]).any()
    assert case(case.sample(0)).history is None


@row("S9", Solver)
def test_s9_a_bad_traced_setting_is_invalid_input(case):
    good = {"rtol": 1e-3, "atol": 0.0}
    data = {name: good[name] for name in case.tolerances} | case.sample(0)
    wrong = dict.fromkeys(case.tolerances, -1.0) | case.settings
    assert wrong
    for name, out_of_range in wrong.items():
        for value in (out_of_range, np.nan):
            found = take(case.batched(stack(data, data | {name: value})), 1)
            assert (found.status, found.steps) == (Status.INVALID_INPUT, 0), name


class Model(eqx.Module):
    weights: jax.Array
    activation: object = jax.nn.relu


@row("S9 model", Solver, lambda case: "f" in case.static and "x0" in case.sample(0))
def test_s9_a_start_may_be_an_unfiltered_model(case):
    data = case.sample(0)
    changes = {
        name: lambda model, *args, fn=fn: fn(model.weights, *args)
        for name, fn in case.static.items()
        if name == "f" or (name.endswith("_fn") and name != "sample_fn")
    }
    start = Model(jax.tree.map(jnp.asarray, data["x0"]))
    found = eqx.filter_eval_shape(lambda: case(data, x0=start, **changes))
    assert found.x.activation is jax.nn.relu
    chex.assert_trees_all_equal_shapes(found.x.weights, start.weights)
