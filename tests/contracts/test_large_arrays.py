"""Row E5 at a size where jax 0.10's own maximum skips NaN on a CPU."""

import jax
import numpy as np
import pytest

from jaxopt_suite import editing, manifolds, solvers

_ALL = np.ones((4, 4))
MEASURES = {
    "kkt_gap": lambda x: solvers.kkt_gap(x, np.full((4, 4), 0.25)),
    "Stiefel": manifolds.Stiefel(4, 4).violation,
    "RIM": manifolds.RIMManifold(4, 4).violation,
    "feature_match_score": lambda x: editing.feature_match_score(
        x[..., None], _ALL[..., None], _ALL, _ALL
    ),
}


@pytest.mark.parametrize("name", MEASURES)
def test_a_nan_shows_in_its_element_of_a_large_batch(name):
    x = np.tile(np.eye(4, dtype=np.float32), (4096, 1, 1))
    x[7, 1, 2] = np.nan
    found = jax.jit(jax.vmap(MEASURES[name]))(x)
    assert np.flatnonzero(np.isnan(found)).tolist() == [7]
