"""Predictors that see only a solver's results, and optimizers inside a solver."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_suite import dp, optimizers, qp, solvers
from tests.support import assert_close


def fit(loss_fn, start, peak_rate, steps):
    optimizer = optimizers.adamw_cwd(
        optax.cosine_decay_schedule(peak_rate, steps), b2=0.95, weight_decay=0.01
    )

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss_fn)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    run = jax.jit(lambda x: jax.lax.scan(step, (x, optimizer.init(x)), length=steps))
    return np.asarray(run(start)[0][0])


def test_a_cost_predictor_learns_from_the_decisions_of_solve_qp():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(32, 2)).astype("f4")
    truth = rng.normal(0, 0.5, (2, 4)).astype("f4")

    def decisions(weights):
        budget = {"A": np.ones((1, 4), "f4"), "b": np.ones(1, "f4"), "lb": 0.0}
        solve = jax.vmap(lambda q: qp.solve_qp(np.eye(4, dtype="f4"), q, **budget))
        return solve(features @ weights).x

    seen = np.asarray(decisions(truth))
    assert (seen < 1e-5).any()  # some bounds are active
    found = fit(lambda w: ((decisions(w) - seen) ** 2).mean(), 0 * truth, 0.05, 200)
    # The budget hides a cost that all items share.
    assert_close(*(x - x.mean(1, keepdims=True) for x in (found, truth)), 0.01)


def test_a_cost_predictor_learns_from_the_totals_of_split():
    rng = np.random.default_rng(0)
    roads = rng.uniform(1, 3, (16, 6, 6, 3)).astype("f4")  # three features of each road
    demands = rng.integers(1, 5, (16, 6)).astype("f4")
    truth = np.array([2.0, 0.5, 1.0], "f4")

    def totals(weights):
        def day(roads, demands):
            return dp.split(np.arange(1, 6), demands, roads @ weights, 7.0).cost

        return jax.vmap(day)(roads, demands)

    seen = np.asarray(totals(truth))
    found = fit(lambda w: ((totals(w) - seen) ** 2).mean(), np.ones(3, "f4"), 0.1, 400)
    assert_close(found, truth, 0.01)


def test_f2sa_takes_the_librarys_optimizers_at_both_levels():
    rng = np.random.default_rng(0)
    mixing = (np.eye(3) + rng.normal(0, 0.2, (3, 3))).astype("f4")
    wanted = rng.normal(size=3).astype("f4")
    found = solvers.solve_bilevel(
        lambda x, y: ((y - wanted) ** 2).sum() / 2,
        lambda x, y: ((y - mixing @ x) ** 2).sum() / 2,
        jnp.zeros(3),
        jnp.zeros(3),
        inner_optimizer=optimizers.sgd_cwd(0.5, momentum=0.3, weight_decay=1e-4),
        outer_optimizer=optimizers.lion_cwd(
            optax.cosine_decay_schedule(0.03, 400), b2=0.9, weight_decay=0.01
        ),
        num_steps=400,
    )
    assert found.success
    assert_close(found.x, np.linalg.solve(mixing, wanted), 0.01)
