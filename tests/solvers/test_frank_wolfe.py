import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxopt_suite import Status, layers, optimizers, sets, solvers


def distance(x, p, scale=1.0, offset=0.0):
    return scale * (((x - p) ** 2).sum() + offset)


def on_simplex(p):
    ordered = np.sort(p)[::-1]
    return np.maximum(
        p - ((np.cumsum(ordered) - 1) / np.arange(1, len(p) + 1)).max(), 0
    )


P = np.random.default_rng(0).uniform(size=8)
RULES = "open_loop short adaptive line_search primal_dual primal_dual_line_search"


@pytest.mark.parametrize(
    ("method", "rule"),
    [
        ("optimistic", "open_loop"),
        ("heavy_ball", "open_loop"),
        *(("vanilla", x) for x in RULES.split()),
    ],
)
def test_the_bound_holds_in_float32_from_any_start_at_any_scale(method, rule):
    statuses = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        p = rng.normal(size=8).astype("f").astype(float) * 2.0 ** rng.integers(-4, 3)
        scale, offset = 2.0 ** rng.integers(-20, 20), float(rng.choice([0, 1, -9, 1e3]))
        found = solvers.frank_wolfe(
            distance,
            sets.Simplex(),
            9 * rng.normal(size=8),
            args=(p, scale, offset),
            method=method,
            step_rule=rule,
            smoothness=2 * scale if rule in ("short", "primal_dual") else None,
        )
        x, least = np.asarray(found.x, float), distance(on_simplex(p), p, scale, offset)
        assert x.min() >= 0
        assert x.sum() == pytest.approx(1, abs=1e-6)
        assert float(found.lower_bound) <= least
        assert distance(x, p, scale, offset) - least <= found.residual + 1e-6 * abs(
            least
        )
        statuses.append(int(found.status))
    assert statuses.count(Status.SOLVED) >= 28
    assert set(statuses) <= {Status.SOLVED, Status.MAX_STEPS}


@pytest.mark.parametrize("method", ["optimistic", "heavy_ball", "vanilla"])
def test_the_solver_and_the_optimizer_follow_the_papers_sums(method):
    x, total, values = np.eye(8)[0], 0, []
    for t in range(1, 21):
        guess = 2 * (x - P) + (method != "vanilla") * total / (2 * t)
        before, x = x, x + 2 / (t + 1) * (np.eye(8)[guess.argmin()] - x)
        total += 4 * t * ((x if method == "optimistic" else before) - P)
        values.append(distance(x, P))
    optimizer = optimizers.frank_wolfe(sets.Simplex(), method=method)

    def step(_, carry):
        updates, state = optimizer.update(2 * (carry[0] - P), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    start = jnp.eye(8)[0]
    found = jax.lax.fori_loop(0, 20, step, (start, optimizer.init(start)))[0]
    np.testing.assert_allclose(found, x, atol=1e-5)
    found = solvers.frank_wolfe(
        distance, sets.Simplex(), start, args=(P,), method=method, max_steps=20
    )
    assert found.value == pytest.approx(min(values), abs=1e-5)


def test_in_a_small_ball_optimism_certifies_as_soon_as_the_vanilla_method():
    rows = np.random.default_rng(0).normal(np.linspace(0.3, 0.5, 16), 1, (4096, 16))

    def loss(x, rows):
        return jax.nn.softplus(-(rows @ x)).mean()

    steps = []
    for radius in 0.3, 0.6, 1.0:
        optimistic, vanilla = (
            solvers.frank_wolfe(
                loss, sets.L1Ball(radius), np.zeros(16), args=(rows,), method=method
            ).check()
            for method in ("optimistic", "vanilla")
        )
        assert optimistic.lower_bound <= vanilla.value
        steps.append([optimistic.steps, vanilla.steps])
    assert np.divide(*np.sum(steps, 0)) < 1.1


def test_a_warm_start_ends_soon_and_never_keeps_a_stale_bound():
    def solve(p, **settings):
        return solvers.frank_wolfe(
            distance, sets.Simplex(), 0 * p, args=(p,), **settings
        )

    first = solve(P).check()
    assert solve(P, init=first).check().steps <= 2
    moved = P[::-1] / 3
    assert solve(moved, init=first).check().lower_bound <= distance(
        on_simplex(moved), moved
    )


def test_a_product_with_an_inexact_oracle_is_certified_and_refuses_derivatives():
    target = np.random.default_rng(0).normal(size=(6, 9))
    values = np.linalg.svd(target, compute_uv=False)
    least = distance(on_simplex(values), values) + 1
    both = sets.Product(
        {"m": sets.NuclearBall(lanczos_steps=3), "b": lambda c: -jnp.sign(c)}
    )

    def solve(target):
        return solvers.frank_wolfe(
            lambda x, m: distance(x["m"], m) + distance(x["b"], 2),
            both,
            {"m": np.ones((6, 9)), "b": 0.0},
            args=(target,),
            max_steps=500,
        )

    found = solve(target)
    # Three Lanczos steps are too few to close the gap, and the bound must show that.
    assert least - 1 < found.lower_bound <= least <= found.value + 1e-4
    with pytest.raises(TypeError, match="derivative"):
        jax.make_jaxpr(jax.grad(lambda target: solve(target).value))(target)


def test_a_penalty_goes_into_the_oracle():
    found = solvers.frank_wolfe(
        distance,
        lambda c: -jnp.sign(c) * (abs(c) > 1),
        0 * P,
        args=(P,),
        penalty_fn=lambda x, p: abs(x).sum(),
    ).check()
    best = np.maximum(P - 0.5, 0)
    assert found.lower_bound <= distance(best, P) + best.sum() <= found.value + 1e-6


def test_bad_problems_certify_nothing():
    def solve(lower, scale, **settings):
        return solvers.frank_wolfe(
            distance, sets.Box(lower, 1), P / 2, args=(P, scale), **settings
        )

    for found, status in (
        (solve(0, -1.0), Status.NON_CONVEX),
        (solve(0, -1.0, convex=False), Status.SOLVED),
        (solve(-np.inf, 1.0), Status.INVALID_INPUT),
        (solve(2, 1.0), Status.INVALID_INPUT),
    ):
        assert (found.status, found.lower_bound) == (status, -np.inf)


@pytest.mark.parametrize("search", [False, True])
def test_primal_dual_descent_bounds_least_squares(search):
    def f(x, a, b):
        return ((a @ x - b) ** 2).sum() / 2

    for seed in range(10):
        rng = np.random.default_rng(seed)
        a, b = (
            rng.normal(size=(12, 6)) * 10.0 ** rng.integers(-3, 4),
            rng.normal(size=12),
        )
        best = np.linalg.lstsq(a, b)[0]
        found = solvers.primal_dual_descent(
            f,
            np.zeros(6),
            args=(a, b),
            radius=2 * np.linalg.norm(best),
            smoothness=None if search else np.linalg.norm(a, 2) ** 2,
        ).check()
        assert f(best, a, b) * (1 - 4e-4) < found.lower_bound <= f(best, a, b)
        assert found.steps < 1000  # single tangents need 3,000 to 33,000


def test_a_class_is_not_taken_for_a_set():
    coverage = solvers.ConcaveOverModular(np.eye(2), "min")
    for use in (
        lambda kind: solvers.frank_wolfe(distance, kind, P, args=(P,)),
        lambda kind: optimizers.frank_wolfe(kind),
        lambda kind: sets.Product({"w": kind}),
        lambda kind: solvers.maximize_submodular(coverage, kind),
        lambda kind: layers.ProjectionLayer([kind]),
    ):
        for kind in sets.L1Ball, sets.Cardinality, sets.Equality:
            with pytest.raises(TypeError, match=f"the class {kind.__name__}. Call it"):
                use(kind)


def test_a_projection_layer_says_why_it_refuses_an_oracle():
    for one in sets.NuclearBall(1), sets.Cardinality(2), sets.Product([sets.Simplex()]):
        with pytest.raises(TypeError, match=r"linear oracle.*frank_wolfe"):
            layers.ProjectionLayer(one)
