import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import sets, solvers
from jaxopt_suite.solvers._frank_wolfe._method import FrankWolfe
from jaxopt_suite.solvers._frank_wolfe._problem import OverSet
from tests.support import data_path, load_example

pytestmark = [pytest.mark.claims, pytest.mark.usefixtures("x64")]


def quadratic(name):
    """Returns f, the set, a start and the smoothness."""
    rng = np.random.default_rng(0)
    if name == "simplex":
        p = rng.uniform(size=1000)
        return lambda x: ((x - p) ** 2).sum(), sets.Simplex(), jnp.eye(1, 1000)[0], 2.0
    a, b = rng.normal(size=(200, 100)), 10 * rng.normal(size=200)
    smoothness = 2 * np.linalg.norm(a, 2) ** 2
    return (
        lambda x: ((a @ x - b) ** 2).sum(),
        sets.KSparsePolytope(10),
        jnp.zeros(100),
        smoothness,
    )


def vanilla_gaps(name, rule):
    """Returns the Frank-Wolfe gap and the method's own at each step."""
    f, one, x0, smoothness = quadratic(name)
    method = FrankWolfe(0.0, 0.0, "vanilla", rule, smoothness, True, 1)
    run = method.prepare(OverSet(f, one, x0, (), None), x0)

    def step(state, _):
        state = method.step(run, state)
        own = state.point.value - state.mean_bound
        return state, (run.f.gap(state.point, state.vertex), own)

    return jax.lax.scan(step, method.init(run, x0, None), length=10_000)[1]


@pytest.mark.parametrize("name", ["simplex", "k_sparse"])
def test_optimism_certifies_sooner_and_the_primal_dual_gap_never_rises(name):
    found = solvers.frank_wolfe(*quadratic(name)[:3], rtol=0, max_steps=10_000)
    vanilla = vanilla_gaps(name, "open_loop")[0][-1]
    print(f"{name}: optimistic {found.residual:.1e}, vanilla {vanilla:.1e}")
    assert 20 * found.residual < vanilla
    assert (np.diff(vanilla_gaps(name, "primal_dual")[1]) < 1e-9).all()


def test_matrix_completion_recovers_the_hidden_entries():
    found, error = load_example("solvers/matrix_completion").complete(
        100, "optimistic", 1000
    )
    print(found, error)
    assert error < 0.1


def test_newton_on_mushrooms_from_near_and_far():
    task = load_example("solvers/_libsvm")
    rows = task.signed_rows(str(data_path("libsvm/mushrooms.bz2")))
    for start, most in (0, 11), (10, 18):
        found = solvers.regularized_newton(
            task.ridge_loss,
            np.full(112, start),
            args=(rows,),
            step_rule="plain",
            target=0.014485866128 + 1e-8,
        )
        print(found)
        assert found.check().steps <= most


def test_newton_on_logsumexp_with_each_curvature():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-1, 1, (200, 50)), rng.uniform(-1, 1, 200)
    a -= np.asarray(jax.nn.softmax(-b)) @ a
    weighted = solvers.WeightedGaussNewtonCurvature(
        lambda x: (a, jax.nn.softmax(a @ x - b))
    )
    for curvature in "exact", weighted, "zero":
        found = solvers.regularized_newton(
            lambda x: jax.nn.logsumexp(a @ x - b),
            np.ones(50),
            curvature=curvature,
            metric=a.T @ a,
            target=jax.nn.logsumexp(-b) + 1e-8,
        )
        print(found)
        assert found.check().steps <= 25


@pytest.mark.parametrize(
    ("p", "knapsack", "greedy", "relaxed"),
    [
        (0.1, 0, 404.13, 404.29),
        (0.5, 0, 771.49, 775.2),
        (0.9, 0, 888.08, 915.15),
        (0.5, 1, 708.13, 715.37),
    ],
)
def test_coverage_of_the_email_graph(p, knapsack, greedy, relaxed):
    path = data_path("snap_graphs/email-Eu-core.txt.gz")
    graph = load_example("solvers/_graphs").neighborhoods(str(path)).astype(float)
    function = solvers.probabilistic_coverage(p * graph)
    limit = (
        sets.Knapsack(1 + np.arange(1005) % 5 / 2, 50)
        if knapsack
        else sets.Cardinality(50)
    )
    steps = []
    for method in ("aapga", "pga") if p == 0.5 else ("aapga",):
        found = solvers.maximize_submodular(
            function, limit, key=jax.random.key(0), method=method, history=True
        )
        assert found.check().value >= 0.99 * greedy
        assert relaxed - 0.01 <= found.upper_bound <= 1.002 * relaxed
        steps.append(int(found.steps))
        print(p, method, found, np.argmax(found.history.value >= 0.999 * relaxed) + 1)
    assert steps == sorted(steps)


@pytest.mark.xfail(reason="11 steps against 15: growing steps serve plain ascent too")
def test_momentum_halves_the_steps_to_the_relaxations_optimum():
    path = data_path("snap_graphs/email-Eu-core.txt.gz")
    graph = load_example("solvers/_graphs").neighborhoods(str(path)).astype(float)
    problem = solvers.probabilistic_coverage(0.5 * graph), sets.Cardinality(50)

    def steps(method):
        found = solvers.maximize_submodular(
            *problem, key=jax.random.key(0), method=method, history=True
        )
        return np.argmax(found.history.value >= 0.999 * 775.2) + 1

    assert 2 * steps("aapga") <= steps("pga")
