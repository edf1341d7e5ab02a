import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

from jaxopt_suite import Status
from jaxopt_suite.layers import QPLayer
from tests.support import assert_close

A = np.array([[1.0, 1, 0], [0, 1, -1]])
Q = -np.array([1.0, 2, 3], "f4")


def base(convert=np.asarray):
    ub = [np.inf, np.inf, 1.5]
    return QPLayer(convert(np.eye(3)), A=convert(A), b=[2.0, 0.0], ub=ub)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_a_known_solution_and_its_slope_in_a_bound(convert):
    layer = base(convert)
    assert repr(layer).startswith("QPLayer(")
    assert layer(Q).dtype == jnp.float32
    assert_close(layer(Q), np.array([0.5, 1.5, 1.5]))

    def loss(ub):
        return jnp.array([1, 2, 4]) @ layer(Q, {"ub": ub})

    assert_close(jax.grad(loss)(np.array([9, 9, 1.5])), np.array([0, 0, 5]))


def test_conflict_is_answered_and_a_problem_without_a_point_is_nan():
    layer = base()
    assert layer.solve(Q, {"lb": 5.0}).status == Status.INFEASIBLE
    assert np.isfinite(layer(Q, {"lb": 5.0})).all()
    assert np.isnan(layer(Q, {"P": -np.eye(3)})).all()


def test_adamw_trains_through_it_and_leaves_it_bit_identical(tmp_path):
    model = eqx.nn.Sequential([eqx.nn.Linear(1, 3, key=jax.random.key(0)), base()])
    inputs = jnp.linspace(0, 1, 8)[:, None]
    targets = jnp.hstack([2 - inputs, inputs, inputs])
    optimizer = optax.adamw(0.1, weight_decay=0.01)
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def loss(params):
        return ((jax.vmap(eqx.combine(params, rest))(inputs) - targets) ** 2).mean()

    def step(carry, _):
        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    (params, _), losses = jax.lax.scan(
        step, (params, optimizer.init(params)), length=150
    )
    assert losses[-1] < 1e-3 * losses[0]
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", eqx.combine(params, rest))
    restored = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", model)
    assert eqx.tree_equal(restored.layers[1], base())


def test_a_layer_answers_a_conflict_but_no_other_failure():
    total = {"A": np.ones((1, 3)), "b": [2.0], "ub": 0.5}
    assert np.isfinite(QPLayer(np.eye(3), **total)(jnp.zeros(3))).all()
    hurried = QPLayer(np.eye(3), **total | {"b": [1.0]}, method="admm", max_steps=1)
    assert np.isnan(hurried(jnp.arange(3.0))).all()
