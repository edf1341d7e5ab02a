import jax
import numpy as np
import pytest

from jaxopt_suite import transport
from tests.support import load_example
from tests.transport import oracles

pytestmark = pytest.mark.claims


@pytest.mark.parametrize("seed", range(2))
def test_the_objective_is_within_a_thousandth_of_the_linear_programs(seed):
    rng = np.random.default_rng(seed)
    shapes = load_example("transport/_densities").shapes(12)
    densities, weights = rng.permutation(shapes)[:3], rng.dirichlet([5, 5, 5])
    found = transport.sobolev_barycenter(densities, weights, rtol=0, max_steps=2000)
    least = oracles.least_objective(densities, weights)
    reached = oracles.objective(found.check().x, densities, weights)
    print(found.value / least, reached / least)
    assert found.value <= least <= reached * (1 + 1e-6) <= 1.001 * least


def test_the_papers_three_values():
    module = load_example("transport/_densities")
    for weights, expected in module.PAPER.items():
        found = transport.sobolev_barycenter(module.shapes(128), weights).check()
        print(found)
        np.testing.assert_allclose(found.value, expected, 0.01)
        np.testing.assert_allclose(found.x.sum(), 1, 1e-5)


def test_the_objective_is_below_both_of_pots():
    example = load_example("transport/barycenters")
    problems = (example.shapes(48), [2, 0, 0, 1]), (example.digits([2])[0], np.ones(10))
    for problem in problems:
        found, bound = example.barycenters(*problem)
        ours, *theirs = (example.objective(x, *problem) for x in found)
        print(bound, ours, theirs)
        assert bound <= ours < min(theirs)


def test_two_balls_give_the_ball_between():
    cells = (np.indices((24, 24, 24)) + 0.5) / 24
    balls = [
        np.linalg.norm(cells - c, axis=0) < r for c, r in ((0.35, 0.2), (0.6, 0.3))
    ]
    found = transport.sobolev_barycenter(balls).check()
    print(found)
    np.testing.assert_allclose(found.value, (3 * 0.25**2 + 0.6 * 0.1**2) / 8, 0.02)
    np.testing.assert_allclose((cells * np.array(found.x)).sum((1, 2, 3)), 0.475, 0.02)


def test_gaussians_on_unequal_sides_meet_the_closed_form():
    cells = (np.stack(np.indices((64, 96)), -1) + 0.5) / 96
    means, widths = (
        np.array([[0.2, 0.2], [0.4, 0.7], [0.3, 0.5]]),
        np.array([4, 6, 2]) / 100,
    )
    squares = ((cells - means[:, None, None]) ** 2).sum(-1)
    found = transport.sobolev_barycenter(
        np.exp(-squares / 2 / widths[:, None, None] ** 2)
    )
    expected = (means.var(0).sum() + 2 * widths.var()) / 2
    np.testing.assert_allclose(found.check().value, expected, 0.005)


def test_faint_differences_are_near_the_optimum_or_no_success():
    cells = (np.stack(np.indices((12, 12)), -1) + 0.5) / 12
    u, v = (np.exp(-50 * ((cells - c) ** 2).sum(-1)) for c in ((0.3, 0.3), (0.7, 0.6)))
    near, far = np.eye(144)[[13, 143]].reshape(2, 12, 12)
    for pair in (
        (u + 10, v + 10),
        (u + 100, v + 100),
        (u, u + 3e-3 * u.sum() * far),
        (near, near + 1e-3 * far),
    ):
        exact = (2 * oracles.objective(pair[0], pair[1:], [1])) ** 0.5
        for steps in (300, 3000):
            found = transport.grid_wasserstein(*pair, max_steps=steps)
            middle = transport.sobolev_barycenter(pair, max_steps=steps)
            share = middle.value / oracles.objective(middle.x, pair, [1, 1])
            print(steps, found.success, found.value / exact, middle.success, share)
            assert not found.success or found.value > 0.97 * exact
            assert not middle.success or share > 0.94


COARSE = pytest.mark.xfail(
    reason="the spanner prices a move by its cluster: 1.41 at p = 5, 2.04 at inf"
)


@pytest.mark.parametrize(
    ("graph", "powers"),
    [
        ("hub", (1, 2, 5, 50, np.inf)),
        ("spanner", (1, 2, 50)),
        pytest.param("spanner", (5,), marks=COARSE),
        pytest.param("spanner", (np.inf,), marks=COARSE),
    ],
)
def test_plans_in_the_plane_are_near_the_optimum(graph, powers):
    example = load_example("transport/wp_matching")
    for seed in range(3):
        for name, pair in [*example.clouds(400, seed).items()][:2]:
            key = jax.random.key(seed)
            index = transport.cluster_index(np.concatenate(pair), key=key)
            assert index.size <= 4 * 800**1.5
            for p in powers:
                found = example.ratios(pair, p, [graph], seed)
                print(name, p, found)
                assert found[graph] <= (1.3 if p <= 5 else 2)
