import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import Status, manifolds
from tests.manifolds.problems import nearest_by_qp
from tests.support import assert_close, stack, take

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(60, 5)) + np.linspace(0, 1, 5)
LOWER, UPPER = np.array([15, 0, 12, 5, 0.0]), np.array([20, 0, 12, 60, 18.0])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("method", ["dual", "dykstra"])
def test_the_projection_is_the_quadratic_program_s(method):
    for bounds in (11, 13), (12, 12), (LOWER, UPPER):
        found = manifolds.rim_projection(Z, 1, *bounds, method=method).check()
        assert_close(found.x, nearest_by_qp(Z, 1, *bounds), 1e-6)


def test_blocks_of_rows_that_overlap_give_the_same_projection(monkeypatch):
    monkeypatch.setattr("jaxopt_suite._kernels._simplices._BLOCK", 80)
    found = manifolds.rim_projection(Z[:59], 1, 11, 13, backend="jax").check()
    assert_close(found.x, nearest_by_qp(Z[:59], 1, 11, 13), 2e-4)


def test_float32_meets_each_sum_at_any_scale_and_offset():
    rows = 10 ** RNG.uniform(-3, 3, 60)
    cases = [(Z * scale, np.ones(60)) for scale in (1e-6, 1e3, 1e6)]
    cases += [(Z + 1e6 * Z[:, :1], np.ones(60)), (Z, rows), (Z, np.full(60, 1e-6))]
    for z, rows in cases:
        bounds = np.array([0.19, 0.21]) * rows.sum()
        found = manifolds.rim_projection(np.float32(z), rows, *bounds)
        x = np.asarray(found.x, float)
        np.testing.assert_allclose(x.sum(1), rows, 1e-5)
        # Only the rounding of large multipliers may keep a column out of bounds.
        assert found.success or abs(found.multipliers).max() > 100 * rows.max()
        if found.success:
            np.testing.assert_allclose(x.sum(0), x.sum(0).clip(*bounds), 3e-5)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"lower": 3}, "lower must add up to at most the rows' total of 4, got 6"),
        ({"upper": 1}, "upper must add up to at least"),
        ({"lower": [2, 1], "upper": [1, 5]}, "column 0"),
        ({"upper": [-1, 9]}, "at least 0"),
        ({"row_sums": -1}, "negative"),
    ],
)
def test_impossible_bounds_are_refused(bounds, message):
    with pytest.raises(ValueError, match=message):
        manifolds.RIMManifold(4, 2, **bounds)


def test_impossible_traced_bounds_give_a_status_or_nan():
    def both(lower):
        point = manifolds.RIMManifold(60, 5, lower=lower).project_point(Z)
        return manifolds.rim_projection(Z, lower=lower), point

    found, points = jax.jit(jax.vmap(both))(np.array([11.0, 13.0]))
    assert found.status.tolist() == [Status.SOLVED, Status.INFEASIBLE]
    assert_close(points, found.x, 1e-4)
    assert np.isnan(points[1]).all()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("retraction", ["dual", "sinkhorn"])
def test_retractions_are_of_first_order_with_some_columns_fixed(retraction):
    bounds = {"lower": [12, 12, 9, 9, 9], "upper": [12, 12, 15, 15, 15]}
    manifold = manifolds.RIMManifold(60, 5, **bounds, retraction=retraction)
    x = np.full((60, 5), 0.2)
    v = np.asarray(manifold.project(x, Z))
    np.testing.assert_allclose(np.r_[v.sum(1), v.sum(0)[:2]], 0, atol=1e-12)
    assert abs(np.vdot(Z - v, v)) < 1e-10
    assert abs(manifold.retract(x, 1e-4 * v) - x - 1e-4 * v).max() < 1e-6


@pytest.mark.usefixtures("x64")
@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")  # in POT's docstrings
def test_sinkhorn_is_pot_s_and_survives_huge_steps():
    import ot

    manifold = manifolds.RIMManifold(60, 5, lower=12, upper=12, retraction="sinkhorn")
    x = np.full((60, 5), 0.2)
    expected = ot.sinkhorn(np.ones(60), np.full(5, 12.0), -Z, 1.0, stopThr=1e-12)
    assert_close(manifold.retract(x, 0.2 * Z), expected, 1e-8)
    assert_close(np.sum(manifold.retract(x * (Z > 0), 1e4 * Z), 1), np.ones(60))
    with pytest.raises(TypeError, match="no derivative"):
        jax.jvp(manifold.retract, (x, Z), (x, Z))


@pytest.mark.usefixtures("x64")
def test_denoising_is_the_convex_program_s_minimum_in_each_channel():
    import cvxpy as cp

    image = RNG.uniform(size=(5, 6, 2))
    image[0, 0, 1] = np.nan
    found = manifolds.rim_denoise(image, weight=0.1, slack=0.05, num_steps=200)
    a, x = image[..., 0], cp.Variable((5, 6), nonneg=True)
    variation = sum(cp.sum(cp.huber(cp.diff(x, axis=i), 0.02)) / 0.04 for i in (0, 1))
    change = cp.abs(cp.sum(x, axis=0) - a.sum(0))
    cp.Problem(
        cp.Minimize(cp.sum_squares(x - a) / 2 + 0.1 * variation),
        [cp.sum(x, axis=1) == a.sum(1), change <= 0.05 * a.sum(0)],
    ).solve("CLARABEL")
    assert_close(found[..., 0], x.value, 1e-4)
    assert np.isnan(found[..., 1]).all()


def test_an_image_in_bytes_is_smoothed_as_one_in_floats():
    image = np.random.default_rng(0).integers(256, size=(4, 5), dtype=np.uint8)
    expected = 255 * manifolds.rim_denoise(image / 255)
    assert_close(manifolds.rim_denoise(image), expected, 1e-3)


def test_ratio_cut_finds_cliques_keeps_sizes_and_reports_bad_graphs():
    groups = np.repeat([0, 1, 2], [3, 4, 5])
    edges = np.argwhere(np.triu(np.ones((12, 12)), 1))
    weights = np.where(np.diff(groups[edges])[:, 0] == 0, 1, 0.01).astype(np.float32)
    good = {"edges": edges, "weights": weights, "lower": 2.0, "upper": 6.0}
    changes = (
        {},
        {"weights": weights * 2.0**20},
        {"lower": 3.5, "upper": 4.5},
        {"edges": edges + 1},
        {"weights": -weights},
        {"weights": weights * np.nan},
        {"upper": 3.0},
    )

    def cut(data):
        key = jax.random.key(0)
        return manifolds.ratio_cut(**data, n=12, k=3, key=key)

    found = jax.jit(lambda x: jax.lax.map(cut, x))(stack(*(good | x for x in changes)))
    assert [Status(x).name for x in found.status.tolist()] == [
        *["FINISHED"] * 3,
        *["INVALID_INPUT"] * 2,
        "NON_FINITE",
        "INFEASIBLE",
    ]
    first = take(found, 0)
    assert (
        (first.labels == first.labels[:, None]) == (groups == groups[:, None])
    ).all()
    assert_close(first.cut, 0.01 * (9 + 8 + 7))
    similar = np.zeros((12, 12))
    similar[tuple(edges.T)] = similar[tuple(edges.T[::-1])] = weights
    spectrum = np.linalg.eigvalsh(np.diag(similar.sum(1)) - similar)
    assert_close(first.value, spectrum[:3].sum(), 1e-3)
    assert_close(found.x[1], first.x)
    assert np.bincount(found.labels[2]).tolist() == [4, 4, 4]
    with pytest.raises(ValueError, match="k must be at most the number of nodes"):
        manifolds.ratio_cut(edges, weights, 12, 13, key=jax.random.key(0))
    with pytest.raises(TypeError, match="no derivative"):
        jax.eval_shape(
            jax.grad(lambda w: cut(good | {"weights": w}).value), jnp.ones(66)
        )


def test_scores_in_float64_are_centred_before_they_are_rounded():
    z = 1e9 + np.array([[1.0, 0.0], [0.8, 0.2]])
    expected = [[0.6, 0.4], [0.4, 0.6]]
    assert_close(manifolds.rim_projection(z, 1, 1, 1).check().x, expected, 1e-4)
    manifold = manifolds.RIMManifold(2, 2, lower=1, upper=1)
    assert_close(manifold.project_point(z), expected, 1e-4)


def test_newton_s_method_reaches_the_ascent_s_point_in_a_few_passes():
    scores = RNG.normal(size=(4000, 8)) + RNG.normal(size=8) / 2
    uneven = np.r_[0, 2, np.full(6, 3998 / 6)]
    cases = [(1, 500, 500), (1, 450, 550), (1, uneven, uneven), (100, 450, 550)]
    for k, (scale, *bounds) in enumerate(cases):
        problem = np.float32(scale * scores), 1, *(x + np.zeros(8) for x in bounds)
        newton, ascent = (
            manifolds.rim_projection(*problem, method=method)
            for method in ("newton", "dual")
        )
        assert_close(newton.check().x, ascent.x, 2e-4 * scale)
        assert newton.steps <= 8 or k > 1
