import jax
import numpy as np
import pytest

from jaxopt_suite import search
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


def test_sprig_beats_random_search_on_the_planted_objective():
    example = load_example("search/planted_prompt")
    genetic, random = (example.shares(x, 10).mean() for x in ("genetic", "random"))
    assert genetic >= max(0.65, random + 0.2)


@pytest.mark.parametrize(("batch_size", "bar"), [(8, 1.5), (64, 0.5)])
def test_genbo_spells_aloha(batch_size, bar):
    task = load_example("search/_landscapes").aloha()
    scores = load_example("search/genbo").trials(task, batch_size, 20)
    assert -scores.max(1).mean() <= bar


def test_genbo_finds_dna_that_binds():
    task = load_example("search/_landscapes").dna(data_path("tfbind8/tfbind8.npz"))
    assert load_example("search/genbo").trials(task, 64, 20)[:, -64:].mean() >= 0.65


def test_autoqd_covers_a_grid_that_it_never_sees():
    example = load_example("search/point_mass")
    ours, random = (
        np.mean([example.judged(example.run(name, x)).coverage for x in range(10)])
        for name in example.METHODS[:2]
    )
    assert ours >= max(0.6, 3 * random)


def test_the_archive_improves_as_pyribs_does():
    from ribs.archives import GridArchive

    from jaxopt_suite.search._autoqd._cma_mae import insert

    bounds, rng = [(-1, 1)] * 2, np.random.default_rng(0)
    peer = GridArchive(
        solution_dim=1,
        dims=(3, 3),
        ranges=bounds,
        learning_rate=0.2,
        threshold_min=-1.0,
    )
    ours = search.CMAMAE(
        np.zeros(1), bounds=bounds, cells=3, learning_rate=0.2, min_score=-1.0
    )
    state = ours.init(key=jax.random.key(0))
    for _ in range(5):
        batch = [rng.normal(size=shape) for shape in ((30, 1), 30, (30, 2))]
        state, gains = jax.jit(insert)(ours, state, *batch)
        np.testing.assert_allclose(gains, peer.add(*batch)["value"], atol=1e-5)
