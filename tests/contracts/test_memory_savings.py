"""The paths that large inputs take to meet row E8 give the plain formulas' values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import editing, objectives
from jaxopt_suite._numerics.host_linalg import pinv
from tests.support import assert_close


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("other_features", [1, 9])
def test_cka_with_more_features_than_examples(other_features):
    given = normal(4, 12), normal(4, other_features)
    x, y = (z - z.mean(0) for z in given)
    sizes = np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y)
    assert_close(editing.linear_cka(*given), ((y.T @ x) ** 2).sum() / sizes)


def test_a_divergence_in_chunks():
    samples, slopes = normal(2, 300), normal(300)

    def loss(slopes):
        return objectives.implicit_score_loss(lambda x, t: slopes * x, samples)

    squares = (samples**2).mean(0)
    expected = slopes**2 @ squares + 2 * slopes.sum(), 2 * slopes * squares + 2
    assert_close(jax.jit(jax.value_and_grad(loss))(slopes), expected)


def test_a_feature_match_in_chunks():
    features, known = normal(3, 3, 4), normal(50, 50, 4)
    mask = normal(50, 50) > 0

    def score(features):
        return editing.feature_match_score(features, known, np.ones((3, 3)), mask)

    def plain(features):
        a, b = known[mask], features.reshape(9, 4)
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        return (a @ b.T).max(1).mean()

    assert_close(*(jax.jit(jax.value_and_grad(fn))(features) for fn in (score, plain)))


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_the_derivative_of_a_pseudo_inverse_of_either_shape(shape):
    left, right = normal(shape[0], 2), normal(2, shape[1])

    def change(invert):
        def inverse(t):
            return invert((left + t) @ (right - t), 1e-5)

        return jax.jit(jax.jacfwd(inverse))(0.0)

    assert_close(change(pinv), change(jnp.linalg.pinv), 1e-4)
