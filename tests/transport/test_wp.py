import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist

from jaxopt_suite import Status, transport
from jaxopt_suite.transport._wp import _clusters, _flow
from tests.support import assert_close
from tests.transport.oracles import dense, matching_cost, ot, plan_cost

N = 150
KEY = jax.random.key(0)
X, Y = np.random.default_rng(0).uniform(size=(2, N, 2)).astype("f")
UNIFORM = np.full(N, 1 / N)
FACTORS = {"hub": 4, "spanner": 4.5, "exact": 1}


def solve(graph, x=X, y=Y, a=UNIFORM, b=UNIFORM, p=2):
    if graph == "exact":
        return transport.exact_wp(x, y, a, b, p=p)
    index = transport.cluster_index(np.r_[x, y], key=KEY)
    return transport.wp_transport(x, y, a, b, p=p, index=index, graph=graph)


def assert_certified(found, least, factor):
    found.check()
    assert found.lower_bound <= least * (1 + 1e-5)
    assert least * (1 - 1e-5) <= found.value <= factor * found.lower_bound * (1 + 1e-5)


@pytest.mark.parametrize("graph", FACTORS)
@pytest.mark.parametrize("p", [1, 2, 5, 20, 50, 1e9, np.inf])
def test_a_plan_is_feasible_certified_and_good(graph, p):
    found, table = solve(graph, p=p), cdist(X, Y)
    plan, least = dense(found.x, N, N), matching_cost(table, p)
    assert_certified(found, least, FACTORS[graph])
    assert found.status == (Status.SOLVED if graph == "exact" else Status.FINISHED)
    assert_close((plan.sum(0), plan.sum(1)), (UNIFORM, UNIFORM))
    assert_close(found.value, plan_cost(plan, table, p))
    assert found.value <= (1.3 if p <= 5 else 2) * least


@pytest.mark.parametrize("graph", FACTORS)
@pytest.mark.parametrize("p", [2, 50, np.inf])
def test_scales_offsets_and_outliers_keep_the_certificate(graph, p):
    far = np.where(np.arange(N)[:, None] < 5, 1e6, 0).astype("f")
    for x, y in (
        (1e-6 * X, 1e-6 * Y),
        (X + 1e6, Y + 1e6),
        (X + far, Y + far),
        (X + far, Y),
    ):
        assert_certified(
            solve(graph, x, y, p=p), matching_cost(cdist(x, y), p), FACTORS[graph]
        )


@pytest.mark.parametrize("graph", ["hub", "exact"])
def test_taking_in_arcs_by_their_price_ends_at_the_same_optimum(graph, monkeypatch):
    expected = [solve(graph, y=Y + 0.3, p=p).lower_bound.item() for p in (1, 20)]
    monkeypatch.setattr(_flow, "_FEW_ARCS", 0)
    monkeypatch.setattr(_flow, "_ARCS_PER_NODE", 2)
    found = [solve(graph, y=Y + 0.3, p=p).check().lower_bound for p in (1, 20)]
    assert_close(found, expected)


@pytest.mark.parametrize("graph", FACTORS)
def test_softmax_weights_zeros_and_any_total(graph):
    weights = np.exp(3 * np.random.default_rng(0).normal(size=(2, N))).astype("f")
    weights[:, :9] = 0
    a, b = 7 * (weights / weights.sum(1, keepdims=True))
    masses = (7 * x.astype(float) / x.astype(float).sum() for x in (a, b))
    least = ot.emd2(*masses, cdist(X, Y) ** 2) ** 0.5
    assert_certified(solve(graph, a=a, b=b), least, FACTORS[graph])
    plan = dense(solve(graph, a=a, b=b, p=np.inf).check().x, N, N)
    assert_close((plan.sum(1), plan.sum(0)), (a, b))


@pytest.mark.usefixtures("x64")
def test_unequal_sizes_on_a_line_follow_the_sorted_order():
    rng = np.random.default_rng(0)
    x, y = np.sort(rng.normal(size=30)), np.sort(rng.normal(size=17))
    a, b = rng.dirichlet(np.ones(30)), rng.dirichlet(np.ones(17))
    ordered, table = ot.emd_1d(x, y, a, b), abs(x[:, None] - y)
    ordered[ordered < 1e-14] = 0
    for p in (1, 3, 50, np.inf):
        found = transport.exact_wp(x, y, a, b, p=p).check()
        plan = dense(found.x, 30, 17)
        np.testing.assert_allclose(
            np.r_[plan.sum(1), plan.sum(0)], np.r_[a, b], 0, 1e-8
        )
        assert_close(found.value, plan_cost(ordered, table, p), 1e-7)


def test_w_inf_ignores_rounding_but_not_a_small_mass():
    x, y = [0.0, 1.0, 100.0], [0.0, 100.0, 500.0]
    for a, b, expected in (
        ([0.1, 0.2, 0.7], [0.3, 0.7, 0.0], 1),
        ([0.1, 0.2, 0.7], [0.3, 0.7, 1e-20], 400),
    ):
        assert transport.exact_wp(x, y, a, b, p=np.inf).check().value == expected


def test_w2_unequal_totals_are_refused_with_both():
    for solver in (
        transport.exact_wp,
        lambda *x, p: transport.wp_transport(*x, p=p, key=KEY),
    ):
        with pytest.raises(ValueError, match="equal totals, got 2 and 1"):
            solver(X, Y, 2 * UNIFORM, UNIFORM, p=2)
        with pytest.raises(ValueError, match="b must not be negative"):
            solver(X, Y, UNIFORM, -UNIFORM, p=2)
        with pytest.raises(ValueError, match=r"p must be in \[1, inf\], got 0.5"):
            solver(X, Y, p=0.5)


def scaled(x, y, scale):
    return jnp.linalg.norm(scale * (x - y))  # whose slope at 0 is NaN


@jax.jit
def slopes(moving, a, p):
    def value(moving):
        x, y, scale = moving
        found = transport.exact_wp(x, y, a, p=p, metric_fn=scaled, args=(scale,))
        return jnp.where(found.success, found.value, 0), found

    return jax.grad(value, has_aux=True)(moving)


@pytest.mark.parametrize("p", [1.0, 3.0, np.inf])
def test_w3_gradients_match_differences_with_coincident_points(p):
    x, y, a = X[:4].astype(float), np.r_[X[:1], Y[1:4]].astype(float), np.full(4, 0.25)
    (by_x, by_y, by_scale), found = slopes((x, y, 1.0), a, p)
    assert_close(by_scale, found.value)
    u, v = np.random.default_rng(0).normal(size=(2, 4, 2)) * [[0], [1], [1], [1]]
    above, below = (
        matching_cost(cdist(x + t * u, y + t * v), p) for t in (1e-6, -1e-6)
    )
    assert_close((by_x * u + by_y * v).sum(), (above - below) / 2e-6, 1e-4)
    grads, found = slopes((x, x, 1.0), a, p)
    assert found.check().value == 0
    assert not any(np.any(grad) for grad in grads)


def test_traced_bad_input_gives_a_status_and_no_gradient():
    x, y, a = X[:4].astype(float), Y[:4].astype(float), np.full(4, 0.25)
    for arguments, status in (
        (((x, y, 1.0), 2 * a, 2.0), Status.INVALID_INPUT),
        (((x, y, 1.0), a, 0.5), Status.INVALID_INPUT),
        (((x, y, 1.0), a * [-1, 3, 1, 1], 2.0), Status.INVALID_INPUT),
        (((x * np.nan, y, 1.0), a, 2.0), Status.NON_FINITE),
    ):
        grads, found = slopes(*arguments)
        assert (found.status, found.steps) == (status, 0)
        assert np.isnan(found.value)
        assert not any(np.any(grad) for grad in grads)
    with pytest.raises(TypeError, match="no derivative"):
        jax.eval_shape(jax.grad(lambda p: transport.exact_wp(x, y, a, p=p).value), 2.0)


def graph_metric():
    lengths = np.random.default_rng(0).integers(1, 9, (60, 60))
    return shortest_path(
        lengths * (np.random.default_rng(1).random((60, 60)) < 0.1), directed=False
    )


@pytest.mark.parametrize("num_levels", [2, 3])
def test_proxy_distances_bracket_a_graph_metric_with_duplicates(
    num_levels, monkeypatch
):
    monkeypatch.setattr(_clusters, "_BLOCK", 1000)  # several blocks
    table, points, every = graph_metric(), np.arange(90) % 60, np.arange(90)
    true = table[points][:, points]
    for seed in range(5):
        key = jax.random.key(seed)
        index = transport.cluster_index(
            points, key=key, num_levels=num_levels, distances=table
        )
        assert index.size <= 2 * num_levels * 90 ** (1 + 1 / num_levels)
        proxy = transport.proxy_distance(index, every[:, None], every, eps=0.1)
        assert (true <= proxy).all()
        assert (proxy <= 2 * num_levels * 1.025 * true * (1 + 1e-5)).all()


def test_a_distance_matrix_with_more_levels():
    table, x, y = graph_metric(), np.arange(30), np.arange(30, 60)
    found = transport.wp_transport(x, y, p=2, key=KEY, num_levels=3, distances=table)
    assert_certified(found, matching_cost(table[:30, 30:], 2), 6)
    broken = table.copy()
    broken[:30, 30:] = broken[30:, :30] = 1e3
    broken[0, 30:] = broken[30:, 0] = 1
    found = [
        transport.wp_transport(
            x, y, p=2, key=jax.random.key(s), num_levels=3, distances=broken
        )
        for s in range(20)
    ]
    assert Status.INVALID_INPUT in [x.status for x in found]
    with pytest.raises(ValueError, match="y must hold indices below 60, got 60"):
        transport.exact_wp(x, y + 1, p=2, distances=table)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ot", None)
    _flow.network_simplex.cache_clear()
    with pytest.raises(ImportError, match=r"\.\[transport\]"):
        transport.exact_wp([0.0], [1.0], p=1)


@pytest.mark.usefixtures("x64")
def test_a_far_mass_too_small_to_count_is_not_lost_in_silence():
    x, a = np.r_[[[1e3, 0]], X[1:20]], np.r_[1e-19, np.full(19, 1 / 19)]
    found = transport.wp_transport(x, Y[:20], a, p=50, key=KEY)
    assert found.status == Status.STALLED or found.value > 999 * 1e-19 ** (1 / 50)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("p", [2, 50, np.inf])
def test_unequal_masses_too_small_to_count_do_not_cancel(p):
    x, y = np.r_[[[1e3, 0]], X[1:20]], np.r_[[[1e3, 0]], Y[1:20]]
    a, b = (np.r_[tiny, np.full(19, 1 / 19)] for tiny in (1e-19, 1e-25))
    for solve in transport.exact_wp, functools.partial(transport.wp_transport, key=KEY):
        for found in solve(x, y, a, b, p=p), solve(x, y, b, a, p=p):
            # The difference has to cross the gap, which only a large p notices.
            assert found.success if p == 2 else found.status == Status.STALLED
        assert solve(x, y, a, a, p=p).success


def test_integer_points_do_not_wrap_around_and_can_still_index():
    def gap(x, y):
        return abs(x - y) + abs(jnp.arange(256)[x.astype(int)] - y)

    found = transport.exact_wp(np.uint8([10]), np.uint8([30]), p=1, metric_fn=gap)
    assert_close(found.check().value, 40)
    with pytest.raises(ValueError, match=r"float32 keeps.*got 16777217"):
        transport.exact_wp([2**24 + 1], [2**24], p=1, metric_fn=gap)


def test_a_point_without_mass_may_be_nan():
    x, y, a = X[:4].astype(float), Y[:4].astype(float), np.array([0, 0.5, 0.25, 0.25])
    grads, found = slopes((x, y, 1.0), a, 2.0)
    x[0] = np.nan, np.inf
    padded_grads, padded = slopes((x, y, 1.0), a, 2.0)
    assert padded.check().value == found.value
    assert_close(padded_grads, grads)


def on_table(table, a, b, p):
    every = np.arange(12)
    return transport.exact_wp(every, every, a, b, p=p, distances=table)


@pytest.mark.parametrize("p", [1, 2, np.inf])
def test_an_infinite_distance_forbids_a_pair(p):
    statuses = set()
    for rng in map(np.random.default_rng, range(12)):
        table = rng.uniform(1, 9, (12, 12))
        allowed = rng.random((12, 12)) < 0.45
        a, b = rng.dirichlet(np.full(12, 5), 2)
        plan = ot.emd(a, b, 1.0 - allowed)
        found = on_table(np.where(allowed, table, np.inf), a, b, p)
        statuses.add(int(found.status))
        if plan[~allowed].sum() > 1e-9:
            assert (found.status, found.value) == (Status.INFEASIBLE, np.inf)
            continue
        plan = dense(found.check().x, 12, 12)
        assert not plan[~allowed].any()
        assert_close((plan.sum(1), plan.sum(0)), (a, b))
        if p < np.inf:
            least = ot.emd2(a, b, np.where(allowed, table**p, 1e6)) ** (1 / p)
            assert_close(found.value, least)
        else:
            assert (
                ot.emd2(a, b, 1.0 - (allowed & (table < 0.9999 * found.value.item())))
                > 1e-9
            )
    assert statuses == {Status.SOLVED, Status.INFEASIBLE}


@pytest.mark.parametrize("p", [2, np.inf])
def test_groups_that_cannot_reach_each_other_balance_up_to_rounding(p):
    group, rng = np.arange(12) // 4, np.random.default_rng(0)
    table = np.where(group[:, None] == group, cdist(X[:12], Y[:12]), np.inf)
    a, b = rng.dirichlet(np.ones(4), (2, 3)).reshape(2, 12) / 3
    plan = dense(on_table(table, a, b, p).check().x, 12, 12)
    assert_close((plan.sum(1), plan.sum(0)), (a, b))
    a[[0, 4]] += 1e-4, -1e-4
    assert on_table(table, a, b, p).status == Status.INFEASIBLE


@pytest.mark.parametrize("graph", ["hub", "spanner"])
def test_a_metric_may_be_infinite_between_groups_alone(graph):
    def solve_on(table):
        return transport.wp_transport(
            x, y, p=2, key=KEY, num_levels=3, distances=table, graph=graph
        )

    x, y, group = np.arange(30), np.arange(30, 60), np.arange(60) % 3
    table = np.where(group[:, None] == group, graph_metric(), np.inf)
    assert_certified(solve_on(table), matching_cost(table[:30, 30:], 2), 7)
    group[0] = 1
    unequal = np.where(group[:, None] == group, graph_metric(), np.inf)
    assert solve_on(unequal).status == Status.INFEASIBLE
    holes = np.where(graph_metric() > 8, np.inf, graph_metric())
    assert solve_on(holes).status == Status.INVALID_INPUT


@pytest.mark.parametrize("p", [1, 2, 5])
def test_the_potentials_solve_the_dual(p):
    weights = np.random.default_rng(0).dirichlet(np.ones(N), 2)
    weights[:, :9] = 0
    costs = cdist(X, Y) ** p
    for a, b in (UNIFORM, UNIFORM), weights / weights.sum(1, keepdims=True):
        f, g = map(np.float64, solve("exact", a=a, b=b, p=p).potentials)
        assert (costs - f[:, None] - g).min() > -1e-5 * abs(f).max()
        assert_close([a @ f, b @ g], [ot.emd2(a, b, costs) / 2] * 2, 1e-4)
    assert_close((costs - g)[:9, 9:].min(1), f[:9])
    found = solve("hub", a=a, b=b, p=p)
    (f, g), used = found.potentials, dense(found.x, N, N) > 0
    assert_close((f[:, None] + g)[used], costs[used], 1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "solve_fn", [transport.exact_wp, functools.partial(transport.wp_transport, key=KEY)]
)
def test_the_cost_its_gradient_and_the_plan_follow_the_masses(solve_fn):
    def value(point):
        a, b = jax.nn.softmax(point[:2])
        found = solve_fn(point[2:4].T, Y[:20].astype(float), a, b, p=2)
        rows, columns, mass = found.x
        return found.value, jnp.zeros((20, 20)).at[rows, columns].add(mass)

    point, direction = np.random.default_rng(0).normal(size=(2, 4, 20))
    outputs = jax.value_and_grad(value, has_aux=True)
    slope = jax.jit(lambda x: jax.jvp(outputs, (x,), (direction,)))
    (above, _), (below, _) = (slope(point + t * direction) for t in (1e-6, -1e-6))
    expected = jax.tree.map(lambda x, y: (x - y) / 2e-6, above, below)
    assert_close(slope(point)[1], expected, 1e-6)


def test_map_coordinates_in_float64_keep_their_digits():
    rng = np.random.default_rng(0)
    cities = np.array([[390e3, 5820e3], [690e3, 5330e3]]).repeat(4, 0)
    x, move = cities + 9 * rng.normal(size=(8, 2)), np.array([0.03, 0.04])
    found = transport.exact_wp(x, x + move, p=2).check()
    assert found.value.dtype == np.float32
    np.testing.assert_allclose(found.value, 0.05, 1e-5)
    rough = transport.wp_transport(x, x + move, p=2, key=jax.random.key(0)).check()
    np.testing.assert_allclose(rough.value, 0.05, 1e-5)
