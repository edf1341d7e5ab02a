"""The projection itself: against Clarabel, on hard sets, and the contract's Q rows."""

import jax
import numpy as np
import pytest

from jaxopt_suite import Status, layers, sets
from tests.layers.oracles import nearest

solve_all = jax.jit(lambda layer, raw, data=None: jax.vmap(layer.solve)(raw, data))


def mix(rng, scale=1.0):
    """Every kind of set in 8 variables, with rows that differ in size by `scale`^2."""
    uneven = np.array([scale, 1 / scale, 1])
    cones = np.array([scale, 1 / scale])
    return {
        "ball": sets.L2Ball(2.2, center=0.1),
        "rows": sets.Inequality(
            uneven[:, None] * rng.normal(size=(3, 8)), -uneven, uneven
        ),
        "shares": sets.Simplex(0.2, indices=[0, 1, 2]),
        "cones": sets.SecondOrderCone(
            cones[:, None, None] * rng.normal(size=(2, 2, 8)),
            f=cones[:, None] * rng.normal(size=(2, 8)) / 4,
            c=2 * cones,
        ),
        "plane": sets.Equality(scale * rng.normal(size=(1, 8)), 0.1 * scale),
        "sparse": sets.L1Ball(2.5, indices=[3, 4, 5, 6]),
        "box": sets.Box(-1.2, np.inf),
    }


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("dtype", "error", "settings"),
    [
        ("float32", 5e-4, {}),
        ("float64", 5e-5, {"newton_after": 0}),
        (
            "float64",
            5e-5,
            {"method": "lifted", "newton_after": None, "max_steps": 9999},
        ),
    ],
    ids=["default", "newton alone", "lifted alone"],
)
def test_any_mix_matches_clarabel_at_any_scale_of_its_rows(dtype, error, settings):
    raw = 3 * np.random.default_rng(9).normal(size=(12, 8)).astype(dtype)
    for seed in range(2):
        expected = [nearest(mix(np.random.default_rng(seed)).values(), x) for x in raw]
        for scale in 1.0, 1e3, 1e6:
            constraints = mix(np.random.default_rng(seed), scale)
            found = solve_all(layers.ProjectionLayer(constraints, **settings), raw)
            np.testing.assert_allclose(found.check().x, expected, atol=error)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_q9_random_polyhedra_by_sample_are_solved_or_found_empty(dtype):
    rng = np.random.default_rng(0)
    A, C = rng.normal(size=(64, 5, 20)), rng.normal(size=(64, 30, 20))
    inside, raw = rng.normal(size=(2, 64, 20))
    b, at = (np.einsum("sij,sj->si", x, inside) for x in (A, C))
    layer = layers.ProjectionLayer([sets.Equality(A[0], 0), sets.Inequality(C[0])])
    for sign in 1, -1:
        upper = at + sign * rng.uniform(size=at.shape)
        data = {0: {"A": A, "b": b}, 1: {"C": C, "upper": upper}}
        found = solve_all(layer, *jax.tree.map(lambda x: x.astype(dtype), (raw, data)))
        statuses, points = np.asarray(found.status), np.asarray(found.x)
        assert np.isfinite(points).all()
        for i in range(64):
            own = sets.Equality(A[i], b[i]), sets.Inequality(C[i], upper=upper[i])
            expected = nearest(own, raw[i])
            assert (statuses[i] == Status.INFEASIBLE) == (expected is None)
            if sign == 1:
                assert statuses[i] == Status.SOLVED
                np.testing.assert_allclose(points[i], expected, atol=1e-3)
    assert 0 < (statuses == Status.INFEASIBLE).sum() < 64


def base(extra=(0, 0, 0), value=0, row=(0, 0, 0), lower=-10, upper=(10, 10, 1.5)):
    """The contract's base problem, with a spare equality and a spare inequality."""
    return layers.ProjectionLayer(
        [
            sets.Equality([[1, 1, 0], [0, 1, -1], extra], [2, 0, value]),
            sets.Box(np.broadcast_to(lower, 3), upper),
            sets.Inequality([row], upper=1.5),
        ]
    ), np.array(upper, float)


@jax.jit
def with_slope(layer, raw, upper):
    def total(upper):
        solution = layer.solve(raw, {1: {"upper": upper}})
        return solution.x @ np.array([1, 2, 4], raw.dtype), solution

    return jax.grad(total, has_aux=True)(upper.astype(raw.dtype))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_q1_q3_q4_variants_of_the_base_problem(dtype):
    raw, solution = np.array([1, 2, 3], dtype), [0.5, 1.5, 1.5]

    def run(**changes):
        layer, upper = base(**changes)
        return with_slope(layer, raw, upper)

    idle = [{"lower": -x, "upper": (x, x, 1.5)} for x in (10, np.inf, 1e20)]
    for changes in *idle, {"extra": (2, 2, 0), "value": 4}:
        slope, found = run(**changes)
        np.testing.assert_allclose(found.check().x, solution, atol=2e-5)
        np.testing.assert_allclose(slope, [0, 0, 5], atol=1e-3)
    for changes in {"row": (0, 0, 1)}, {"lower": (-10, -10, 1.5)}:
        slope, found = run(**changes)
        np.testing.assert_allclose(found.check().x, solution, atol=2e-5)
        assert np.abs(slope).max() <= 5.01

    for changes, rows in (
        ({"extra": (2, 2, 0), "value": 5}, [0, 2]),
        ({"value": 1}, [2]),
        ({"lower": (-10, -10, 2)}, [5]),
        ({"upper": (-np.inf, 10, 1.5)}, [3]),
        ({"lower": (-10, 2, -10)}, [4, 5]),
    ):
        slope, found = run(**changes)
        assert found.status == Status.INFEASIBLE, changes
        assert np.isfinite(found.x).all()
        assert np.flatnonzero(np.asarray(found.violation) > 1e-3).tolist() == rows
        assert not np.any(slope)


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        (list, [1, 2, 3]),
        (
            lambda: [
                sets.Equality(np.ones((0, 3)), []),
                sets.Inequality(np.ones((0, 3))),
            ],
            [1, 2, 3],
        ),
        (lambda: sets.Equality([[1, 1, 1]], 0), [-1, 0, 1]),
        (lambda: sets.Inequality([[1, 1, 1]], upper=0), [-1, 0, 1]),
        (lambda: sets.Box(0, 2), [1, 2, 2]),
        (lambda: sets.Simplex(3), [0, 1, 2]),
        (lambda: sets.L1Ball(1), [0, 0, 1]),
    ],
)
def test_q2_no_rows_or_a_lone_simple_set_takes_no_step(constraints, expected):
    found = layers.ProjectionLayer(constraints()).solve([1, 2, 3]).check()
    np.testing.assert_allclose(found.x, expected, atol=1e-6)
    assert found.steps == 0


def test_q8_a_short_bound_is_named_with_its_matrix():
    with pytest.raises(ValueError, match=r"upper .*\(2,\).* C .*\(2, 3\).*\(1,\)"):
        sets.Inequality(np.ones((2, 3)), upper=[1])


def test_a_large_batch_keeps_each_samples_own_status_and_multipliers():
    rng = np.random.default_rng(0)
    A, C = np.ones((2, 6)), rng.normal(size=(130, 6))
    layer = layers.ProjectionLayer(
        {"rows": sets.Inequality(C, upper=1), "sums": sets.Equality(A, 0)}
    )
    raw, b = rng.normal(size=(259, 6)), np.zeros((259, 2))  # two uneven chunks
    b[3], b[200], raw[258, 0] = (0, 1), (100, 100), np.nan
    found = jax.tree.map(np.asarray, solve_all(layer, raw, {"sums": {"b": b}}))
    failed = {i: found.status[i] for i in np.flatnonzero(~found.success)}
    assert failed == {
        3: Status.INFEASIBLE,
        200: Status.INFEASIBLE,
        258: Status.NON_FINITE,
    }
    balance = found.x - raw + found.multipliers @ np.vstack([C, A])
    assert np.abs(balance[found.success]).max() <= 1e-4
    slopes = jax.grad(lambda raw: jax.vmap(layer)(raw)[:258, 0].sum())(raw)
    for i in 0, 129, 130, 257:
        expected = nearest(layer.constraints.values(), raw[i])
        np.testing.assert_allclose(found.x[i], expected, atol=2e-4)
        active = np.vstack([C[C @ expected > 1 - 1e-5], A[:1]])
        tangent = np.eye(6) - np.linalg.pinv(active) @ active
        np.testing.assert_allclose(slopes[i], tangent[0], atol=1e-3)
