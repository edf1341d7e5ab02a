import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import editing
from tests.support import assert_close

KEY = np.array([0, 1], np.uint32)
ALPHAS = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)).astype("f4")
Z, A, B = np.random.default_rng(0).normal(size=(3, 4, 4, 3)).astype("f4")
ALL, LEFT = np.ones((4, 4), bool), np.tile(np.arange(4) < 2, (4, 1))


def looped_score(features, known, region, mask, window=np.inf):
    here, there = np.argwhere(region), np.argwhere(mask)
    best = []
    for p in there:
        near = abs(here - here.mean(0) - p + there.mean(0)).max(1) <= window
        a, b = features[*here[near].T].astype(float), known[*p].astype(float)
        best.append(max(a @ b / np.linalg.norm(a, axis=1) / np.linalg.norm(b)))
    return np.mean(best)


@pytest.mark.parametrize("window", [0.0, 1.0, 9.0])
def test_the_score_matches_a_loop(window):
    found = editing.feature_match_score(Z, A, LEFT, ~LEFT, window=window)
    assert_close(found, looped_score(Z, A, LEFT, ~LEFT, window))
    assert editing.feature_match_score(Z, A, ~ALL, LEFT, window=window) == 0


def test_a_thin_or_soft_mask_selects_the_cells_that_it_covers_best():
    stroke = np.tile(np.isin(np.arange(16), [3, 4]), (16, 1))
    for mask in stroke, 0.4 * LEFT:
        found = editing.feature_match_score(Z, A, mask, mask)
        assert_close(found, looped_score(Z, A, LEFT, LEFT))


def gaussian(z, t, mean):
    """The exact denoiser of pixels with this mean and a deviation of 0.5."""
    share = jnp.asarray(ALPHAS)[t]
    return (1 - share) ** 0.5 * (z - share**0.5 * mean) / (1 - 0.75 * share), z


def test_ddim_with_classifier_free_guidance_recovers_a_gaussian():
    options = {"cond": 2.0, "uncond": 1.0, "guidance_scale": 2.0, "clip": None}
    steps = np.arange(999, -1, -1)
    found = editing.pivotal_sample(gaussian, Z, [], ALPHAS, steps, key=KEY, **options)
    assert_close(found, 3 + 0.5 * Z, 0.01)


def halving(z, t, cond):
    return z / 2, z


def one_step(references, **options):
    options |= {"clip": None, "reference_step": 0, "key": KEY}
    found = editing.pivotal_sample(halving, Z, references, [1, 0.36, 0], [1], **options)
    return (Z - 0.6 * np.asarray(found)) / 0.8 - Z / 2  # what was added to eps


def test_a_step_adds_each_identitys_gradient_in_its_own_region():
    references = [editing.Reference(A, ALL, LEFT), editing.Reference(B, LEFT, ALL)]
    expected = np.zeros(Z.shape)
    for place in np.ndindex(Z.shape):
        x, step = references[place[1] >= 2], np.zeros(Z.shape)
        step[place] = 1e-5
        high, low = (
            1 / (1 + looped_score(Z + s, x.image, x.region, x.mask))
            for s in (step, -step)
        )
        expected[place] = 8.5 * (high - low) / 2e-5
    assert_close(one_step(references, strength=8.5, relative=False), expected, 1e-3)


def test_a_relative_strength_is_a_share_of_eps_and_spares_the_rest():
    references = [editing.Reference(A, ALL, LEFT)]
    plain, found = one_step([]), one_step(references, strength=0.25)
    np.testing.assert_array_equal(one_step(references, strength=0.0), plain)
    np.testing.assert_array_equal(found[~LEFT], plain[~LEFT])
    assert_close(np.linalg.norm(found), np.linalg.norm(Z[LEFT]) / 8)


def test_a_mask_from_an_image_file_counts_as_a_boolean_one():
    as_bytes = editing.Reference(A, ALL, 255 * LEFT.astype("u1"))
    assert_close(one_step([as_bytes]), one_step([editing.Reference(A, ALL, LEFT)]))


@pytest.mark.parametrize(
    ("denoiser", "image", "step", "message"),
    [
        (halving, A.astype("u1"), 9, r"references\[0\].image must be floats"),
        (halving, A, 900, "timesteps must reach 600"),
        (lambda z, t, cond: z, A, 9, "denoiser must return a pair"),
    ],
)
def test_what_would_spoil_the_guidance_is_refused(denoiser, image, step, message):
    references = [editing.Reference(image, ALL, LEFT)]
    with pytest.raises((TypeError, ValueError), match=message):
        editing.pivotal_sample(denoiser, Z, references, ALPHAS, [step], key=KEY)


def test_betas_in_place_of_the_schedule_are_refused():
    with pytest.raises(ValueError, match="alphas_cumprod must fall"):
        editing.pivotal_sample(halving, Z, [], [1e-4, 0.02], [1], key=KEY)


def test_self_attention_fills_a_region_and_the_stronger_subject_wins():
    cross = np.array([[[0.9, 0.1, 0, 0, 0, 0]], [[0.3, 0.5, 0.6, 0.1, 0, 0]]], "f4")
    pairs = np.kron(np.eye(3), np.full((2, 2), 0.5)).astype("f4")
    found = np.asarray(editing.region_masks(cross, pairs))[:, 0]
    np.testing.assert_array_equal(found, [[1, 0, 0, 0, 0, 0], [0, 1, 1, 1, 0, 0]])


class Attending(eqx.Module):
    queries: np.ndarray

    def __call__(self, z, t, word):
        return 0 * z, jax.nn.sigmoid(self.queries @ word)


def test_the_pivot_loss_trains_the_encoder_and_not_the_denoiser():
    pivot = jax.jit(lambda: editing.PivotEncoder(eqx.nn.Identity(), 2, 3, key=KEY))()

    @jax.jit
    @jax.value_and_grad
    def loss(models, weight):
        word = models[0](np.ones(2, "f4"), Z[0, 0])
        return editing.pivot_loss(
            models[1], word, A, LEFT, ALPHAS, localization_weight=weight, key=KEY
        )

    models = pivot, Attending(B[:2, :2])
    (with_term, grads), (without, _) = loss(models, 1.0), loss(models, 0.0)
    word = np.asarray(pivot.weight) @ np.r_[1, 1, Z[0, 0]]
    attention = 1 / (1 + np.exp(-B[:2, :2] @ word))
    assert_close(with_term - without, np.mean((attention - [1, 0]) ** 2))
    assert np.all(grads[0].weight)
    assert not np.any(grads[1].queries)
