"""The QP and the Newton step of the SQP, at points that rounding makes awkward."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_suite.control._dense import dense_model
from jaxopt_suite.control._sqp._local_model import local_model, newton_step
from jaxopt_suite.control._sqp._model import Subproblem
from jaxopt_suite.control._sqp._solver import SQP


def test_the_newton_step_stays_on_a_vertex_whatever_the_lengths():
    rows = jnp.array(
        [[-1, -0.2, 0.4, 1.1], [0.2, 1.2, 1.1, 0.5], [1, 0, 0, 0], [0, -1, 0, 0]]
    )
    x, y = jnp.zeros(4), jnp.array([0.35, 0.6, 1.9, 1.0])
    model = dense_model(lambda x: (-y @ rows @ x, x[:0], rows @ x), x, None)

    @jax.jit
    def step(length):
        guess = y.at[0].add(2e-4)
        method = SQP(1e-4, 0.0)
        setup = method.prepare(SimpleNamespace(model=lambda: model), (x, guess))
        state = method.init(setup, None, None)
        point = state.point._replace(cost=jnp.full(4, 100.0))
        return newton_step(local_model(model, point, point.quadratic, length))

    found = step(jnp.array([1.0, 150, 50, 1]))
    assert found.consistent
    np.testing.assert_allclose(found.d, 0, atol=1e-6)
    np.testing.assert_allclose(found.y, y, atol=1e-5)


def test_a_broken_row_that_no_step_changes_pays_its_penalty():
    x, one = jnp.array([1e-25, 1e-25]), jnp.ones(1)
    model = dense_model(
        lambda x: (x @ (x / 2 - 1), x[:0], (x @ x + 0.1)[None]), x, None
    )

    @jax.jit
    def solve(penalty):
        vectors = -jnp.inf * one, -0.1 * one, penalty * one, 0 * one
        task = Subproblem(*vectors, 1.0, 1e-5, jnp.ones(2), jnp.ones(2), None)
        return model.solve(model.expand(x, 0 * one, 1.0), task)

    d, y, _ = solve(1e6)
    np.testing.assert_allclose(d, 1, 1e-5)
    np.testing.assert_array_equal(y, 1e6)
