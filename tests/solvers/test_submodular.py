import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from jax.sharding import PartitionSpec

from jaxopt_suite import Status, sets, solvers
from tests.support import two_devices

KEY, MASKS = jax.random.key(0), np.array(list(itertools.product([0, 1], repeat=10)))
PHI = {
    "saturating": lambda z: -np.expm1(-z),
    "min": lambda z: np.minimum(z, 0.7),
    "sqrt": np.sqrt,
    "log1p": np.log1p,
    jnp.tanh: np.tanh,
}
KINDS = "cardinality", "knapsack", "partition"
# The other pairs of a function and a constraint run with the claims.
PAIRS = [(phi, KINDS[i % 3]) for i, phi in enumerate(PHI)]


def limits(kind, rng):
    """Returns a constraint, and which of all subsets keep it."""
    if kind == "cardinality":
        k = rng.integers(0, 12)
        return sets.Cardinality(k), MASKS.sum(1) <= k
    if kind == "knapsack":
        costs, budget = (
            (rng.integers(0, 9, 10) / 10).astype("f"),
            np.float32(rng.integers(20) / 10),
        )
        return sets.Knapsack(costs, budget), MASKS @ costs.astype(float) <= float(
            budget
        )
    groups, most = rng.integers(0, 3, 10), rng.integers(0, 3, 3)
    return sets.PartitionMatroid(groups, most), (MASKS @ np.eye(3)[groups] <= most).all(
        1
    )


def compare_with_brute_force(phi, kind, method="aapga"):
    shares = []
    for seed, unit in enumerate([1] * 40 + [1e-4, 1e-6, 1e-9] * 8):
        rng = np.random.default_rng(seed)
        matrix = (
            rng.random((8, 10)) * (rng.random((8, 10)) < 0.3) * 10 ** rng.uniform(-1, 1)
        )
        scale = 10.0 ** rng.integers(-6, 7)
        weights, linear = scale * rng.random(8), scale * (seed % 2) * rng.random(10) / 9
        linear *= min(unit, 1)
        constraint, feasible = limits(kind, rng)
        function = solvers.ConcaveOverModular(
            unit * matrix,
            phi,
            weights=weights,
            linear=linear,
            cap=0.7 if phi == "min" else None,
        )
        found = solvers.maximize_submodular(
            function, constraint, key=KEY, method=method
        ).check()
        values = PHI[phi](unit * MASKS @ matrix.T) @ weights + MASKS @ linear
        index, best = (
            np.asarray(found.x) @ 2 ** np.arange(9, -1, -1),
            values[feasible].max(),
        )
        assert feasible[index]
        assert found.value == pytest.approx(values[index], rel=1e-5, abs=0)
        assert best <= found.upper_bound * (1 + 1e-6)
        assert found.status != Status.SOLVED or values[index] >= 0.9989 * best
        shares.append(values[index] / best if best else 1)
    assert np.mean(shares) > (0.95 if method == "greedy" else 0.98)


@pytest.mark.parametrize("case", [*PAIRS, ("min", "knapsack", "greedy")])
def test_brute_force_lies_between_the_value_and_the_bound(case):
    compare_with_brute_force(*case)


P = np.random.default_rng(0).random((24, 30)).astype("f")
P = np.where(P < 0.6, 0, P**8)


def test_sparse_greedy_is_the_textbook_one_and_formats_agree():
    missed, mask = np.ones(24), np.zeros(30, bool)
    for _ in range(5):
        choice = np.argmax(missed @ P * ~mask)
        mask[choice], missed = True, missed * (1 - P[:, choice])
    function = solvers.probabilistic_coverage(scipy.sparse.coo_array(P))
    found = solvers.maximize_submodular(function, sets.Cardinality(5), method="greedy")
    np.testing.assert_array_equal(found.x, mask)
    halves = BCOO.from_scipy_sparse(scipy.sparse.coo_array(P / 2))
    twice = BCOO(
        (np.tile(halves.data, 2), np.tile(halves.indices, (2, 1))), shape=P.shape
    )

    def value(p):
        return solvers.probabilistic_coverage(p)(mask)

    for found in value(twice), jax.jit(value)(twice):
        assert found == pytest.approx(24 - missed.sum(), rel=1e-5)


def test_rows_on_two_devices_give_the_result_of_one():
    def solve(p, axis_name=None):
        function = solvers.probabilistic_coverage(p)
        return solvers.maximize_submodular(
            function, sets.Cardinality(5), key=KEY, axis_name=axis_name
        )

    sharded = jax.shard_map(
        lambda p: solve(BCOO.fromdense(p, nse=p.size), "devices"),
        mesh=two_devices(),
        in_specs=PartitionSpec("devices"),
        out_specs=PartitionSpec(),
    )
    found, expected = jax.jit(sharded)(P).check(), solve(P)
    np.testing.assert_array_equal(found.x, expected.x)
    assert found.upper_bound == pytest.approx(float(expected.upper_bound), rel=1e-4)
    assert solve(np.ceil(P)).check().value == pytest.approx(24)
    for bad in solve(-P), solve(2 * P):
        assert (bad.status, bad.upper_bound) == (Status.INVALID_INPUT, np.inf)
        assert not bad.x.any()
    with pytest.raises(TypeError, match="no derivative"):
        jax.make_jaxpr(jax.grad(lambda p: solve(p).value))(P)


def test_negative_costs_and_a_convex_function_are_invalid():
    for cost, power in (-1, 0.5), (1, 2.0):
        function = solvers.ConcaveOverModular(
            P, jax.tree_util.Partial(raised, np.array(power))
        )
        found = solvers.maximize_submodular(
            function, sets.Knapsack(np.full(30, cost), 3), method="greedy"
        )
        assert found.status == Status.INVALID_INPUT


def raised(power, z):
    return z**power


def compare_batches_with_greedy(phi, reached, k):
    """Returns the default's steps of ascent, where choices reach so many rows."""
    rng, n = np.random.default_rng(0), 10_000
    entries, weights = rng.uniform(0.3, 1, (n, 4)), rng.uniform(1, 2, 2000)
    rows = (rng.integers(0, reached, n)[:, None] + np.arange(4)) % reached
    places = rows.ravel(), np.repeat(np.arange(n), 4)
    function = solvers.ConcaveOverModular(
        scipy.sparse.coo_array((entries.ravel(), places), (2000, n)),
        phi,
        cap=0.7 if phi == "min" else None,
        weights=weights,
        linear=1e-3,
    )
    found = solvers.maximize_submodular(function, sets.Cardinality(k), key=KEY).check()

    def value(mask):
        loads = np.bincount(rows[mask].ravel(), entries[mask].ravel(), 2000)
        return weights @ PHI[phi](loads) + 1e-3 * mask.sum(), loads[rows]

    greedy = np.zeros(n, bool)
    for _ in range(int(k)):
        _, loads = value(greedy)
        gains = (weights[rows] * (PHI[phi](loads + entries) - PHI[phi](loads))).sum(1)
        greedy[np.where(greedy, -1, gains).argmax()] = True
    assert found.x.sum() <= k
    assert found.value == pytest.approx(value(np.asarray(found.x))[0], rel=1e-5)
    assert 0.995 * value(greedy)[0] <= found.value
    assert value(greedy)[0] <= found.upper_bound
    return found.steps


def test_many_choices_a_round_are_as_good_as_greedy():
    for k in 300.5, 3.0, 0.0:
        assert compare_batches_with_greedy("min", 2000, k) == 0
