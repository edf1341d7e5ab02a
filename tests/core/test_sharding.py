"""Sharded data beyond the contract's one `vmap` over one mesh axis."""

import concurrent.futures
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxopt_suite import dp, layers, objectives, qp, sets, solvers
from tests.support import assert_close, gathers, run_python, sharded

pytestmark = pytest.mark.devices
AXES = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
X = np.random.default_rng(0).random((8, 4)).astype(np.float32)
EYE = np.eye(4, dtype=np.float32)


def project(point):
    return qp.solve_qp(EYE, 0.5 - point, lb=0).x


def split(demands, tour=(1, 2, 3)):
    return dp.split(jnp.array(tour), demands, 1 - EYE, 1.5).cost


def inventory(demands):
    customer = {"max_level": 2, "initial_level": 1, "holding_cost": 1}
    return dp.inventory_reinsertion(demands, EYE, EYE, stockout_cost=9, **customer).cost


CALLS = {
    "qp": jax.vmap(project),
    "jacobians": jax.vmap(jax.jacrev(project)),
    "split": split,
    "tours": lambda x: jax.vmap(split, (None, 0), 1)(
        x, np.array([[1, 2, 3], [3, 1, 2]])
    ),
    "minplus": lambda x: dp.minplus_matmul(x, EYE),
    "inventory": inventory,
}


@AXES
@pytest.mark.parametrize("name", CALLS)
def test_rows_stay_on_their_axis_of_a_mesh_with_two(name, kind):
    mesh = jax.make_mesh((2, 2), ("model", "data"), (kind, kind))
    rows = sharded(X, mesh, "data")
    compiled = jax.jit(CALLS[name]).lower(rows).compile()
    assert not gathers(compiled)
    with jax.set_mesh(mesh):
        eager = CALLS[name](rows)
    for found in (compiled(rows), eager):
        assert found.sharding.is_equivalent_to(rows.sharding, found.ndim)
        assert_close(found, CALLS[name](X))


@AXES
@pytest.mark.parametrize("closed", [False, True])
def test_a_solver_takes_sharded_data_as_args_or_in_a_closure(closed, kind):
    def loss(w, rows):
        return jnp.cosh(rows @ w - 1).sum()

    expected = solvers.regularized_newton(loss, EYE[0], args=(X,)).check().x
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("data",), (kind,))):
        rows = sharded(X, mesh)
        f, args = ((lambda w: loss(w, rows)), ()) if closed else (loss, (rows,))
        found = solvers.regularized_newton(f, EYE[0], args=args)
        assert_close(found.check().x, expected, 1e-3)


@AXES
def test_a_derivative_reaches_sharded_data_that_an_objective_closes_over(kind):
    @jax.jit
    @jax.value_and_grad
    def fit(rows):
        return solvers.least_squares_lm(lambda w: rows @ w - 1, EYE[0]).x.sum()

    expected = fit(X)
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("data",), (kind,))):
        for rows in (jax.device_put(X, jax.P()), sharded(X, mesh)):
            assert_close(fit(rows), expected, 1e-3)


@pytest.mark.parametrize("name", ["qp", "layer", "fit"])
def test_a_gradient_passes_shard_map_beside_data_that_all_devices_share(name):
    layer = layers.ProjectionLayer([sets.Equality(X[:1], 1.0), sets.Box(0, 1)])

    def fit(y):
        return solvers.least_squares_lm(lambda w: X[:4] @ w - y, EYE[0]).x

    batch = jax.vmap({"qp": project, "layer": layer, "fit": fit}[name])
    mesh, spec = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), jax.P("data")
    divided = jax.shard_map(batch, mesh=mesh, in_specs=spec, out_specs=spec)
    found, expected = (
        jax.jit(jax.grad(lambda x, fn=fn: (fn(x) ** 2).sum()))(X)
        for fn in (divided, batch)
    )
    assert_close(found, expected, 1e-3)


@AXES
def test_a_contrastive_loss_sees_the_whole_batch(kind):
    fn = jax.jit(jax.value_and_grad(lambda x: objectives.clip_loss(x, x**2, 0.1)))
    expected = fn(X)
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("data",), (kind,))):
        assert_close(fn(sharded(X, mesh)), expected)


def test_an_eager_derivative_under_an_explicit_mesh():
    expected = jax.jacrev(project)(X[0])
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        assert_close(jax.jacrev(project)(X[0]), expected)


def test_two_processes_solve_their_own_rows():
    with socket.socket() as free:
        free.bind(("localhost", 0))
        port = free.getsockname()[1]
    code = f"""
import os, jax
jax.distributed.initialize("localhost:{port}", 2, int(os.environ["RANK"]))
from tests.core.test_sharding import *
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("data",), (kind,))
    for name in ("qp", "jacobians", "split"):
        rows = sharded(X, mesh)
        compiled = jax.jit(CALLS[name]).lower(rows).compile()
        assert not gathers(compiled)
        (own,) = compiled(rows).addressable_shards
        assert_close(own.data, np.asarray(CALLS[name](X))[own.index])
print(len(own.data))
"""
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        runs = threads.map(lambda rank: run_python(code, RANK=rank), "01")
        assert [run.stdout.split()[-1] for run in runs] == ["4", "4"]
