import chex
import jax
import numpy as np
import optax
import pytest

from jaxopt_suite import optimizers
from tests.support import assert_close

RNG = np.random.default_rng(0)
GRADS, PATHS = RNG.normal(size=(30, 3)).astype("f4"), RNG.integers(4, size=30)


def run(transformation, grads=GRADS, paths=PATHS):
    def step(state, inputs):
        return transformation.update(inputs[0], state, GRADS[0], path=inputs[1])[::-1]

    return jax.lax.scan(step, transformation.init(GRADS[0]), (grads, paths))


def test_the_updates_follow_the_paper():
    (m, v, table), last, expected = np.zeros((3, 4, 3)), np.zeros(4), []
    for k, (g, p) in enumerate(zip(10 * GRADS, PATHS, strict=True), 1):
        a, b = np.array([0.9, 0.999]) ** ((k - last[p]) / 4)
        m[p], v[p] = a * m[p] + (1 - a) * g, b * v[p] + (1 - b) * g**2
        u = m[p] / (1 - 0.9 ** (k / 4)) / (np.sqrt(v[p] / (1 - 0.999 ** (k / 4))) + 0.1)
        saga = u - table[p] + table.sum(0) / max(1, np.count_nonzero(last))
        expected.append(-0.5 * (saga + 0.2 * GRADS[0]))
        table[p], last[p] = u, k
    optimizer = optimizers.scrapl(0.5, 4, eps=0.1, grad_scale=10, weight_decay=0.2)
    assert_close(run(optimizer)[1], np.array(expected))


def test_one_path_is_adam():
    found = run(optimizers.scale_by_p_adam(1), paths=0 * PATHS)[1]
    assert_close(
        found, run(optax.with_extra_args_support(optax.scale_by_adam()))[1], 1e-4
    )


def test_saga_forgets_a_huge_update():
    grads = np.where(np.arange(30)[:, None] == 1, 1e15, 1).astype("f4") * np.ones(
        3, "f4"
    )
    assert_close(
        run(optimizers.scale_by_p_saga(4), grads, np.arange(30) % 4)[1][-1], np.ones(3)
    )


def test_a_path_that_does_not_exist_is_refused_or_shows_and_spoils_no_table():
    optimizer = optimizers.scrapl(0.1, 4)
    for extra in {}, {"path": 4}, {"path": 1.0}:
        with pytest.raises((TypeError, ValueError), match="path"):
            optimizer.update(GRADS[0], optimizer.init(GRADS[0]), GRADS[0], **extra)
    state, updates = run(optimizer, GRADS[:3], np.array([-1, 4, 0]))
    assert np.isnan(updates).all(1).tolist() == [True, True, False]
    chex.assert_tree_all_finite(state)
