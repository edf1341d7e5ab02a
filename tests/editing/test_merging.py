import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxopt_suite import editing, pretrained
from tests.support import assert_close

KEY = np.array([0, 1], np.uint32)


def model(seed):
    w = np.random.default_rng(seed).normal(size=(2, 3))
    return {
        "w": w[0].astype("f4"),
        "half": w[1].astype(jnp.bfloat16),
        "n": np.array(seed),
    }


def test_the_ends_are_exact_and_other_leaves_come_from_the_first():
    a, b = model(1), model(2)
    chex.assert_trees_all_equal(editing.interpolate(a, b, 0.0), a, strict=True)
    chex.assert_trees_all_equal(editing.interpolate(a, b, 1.0), b | {"n": a["n"]})


def test_task_arithmetic_at_one_nth_is_the_mean():
    base, *tuned = (model(i)["w"] for i in range(4))
    assert_close(editing.task_arithmetic(base, tuned, 1 / 3), np.mean(tuned, 0))
    assert_close(editing.average(tuned, [1, 0, 3]), np.average(tuned, 0, [1, 0, 3]))


def test_ties_by_hand_trims_each_tensor_and_each_layer_of_a_stack():
    tasks = np.array([[4, -3, 2, 0.1, 1, 0], [2, 5, 0.5, 0.2, -1, 3]], "f4")

    def merged(split_fn, scale, density, **options):
        base, *tuned = ({"w": split_fn(1 + x)} for x in (0 * tasks[0], *tasks))
        found = editing.ties_merge(base, tuned, scale, density=density, **options)
        return np.ravel(found["w"]) - 1

    ways = {None: lambda x: np.split(x, 2), ("w",): lambda x: x.reshape(2, 3)}
    for stacked, halves in ways.items():
        found = merged(halves, 2, 0.5, stacked=stacked)
        assert_close(found, 2 * np.array([3, 5, 0, 0.1, 0, 3]))
        found = merged(halves, [1, 0.5], [1, 0.3], stacked=stacked)
        assert_close(found, [4, -3, 2, 0.1, 1, 1.5])
    with pytest.raises(ValueError, match="stacked must name subtrees, got 'v'"):
        merged(halves, 1, 0.5, stacked=["v"])
    with pytest.raises(ValueError, match="density must be in"):
        merged(halves, 1, [0.5, 0])


def test_ties_trims_a_fine_tune_that_touched_one_layer_of_one_map():
    base = pretrained.random_language_model(key=KEY)
    change = np.random.default_rng(0).normal(size=(64, 16)).astype("f4")
    merged = editing.ties_merge(base, [base.add_to_projection(1, change)], density=0.25)
    kept = np.where(abs(change) >= np.sort(abs(change), None)[-256], change, 0)
    assert_close(merged, base.add_to_projection(1, kept))


def test_ties_needs_less_than_one_model_in_temporaries():
    model = [jax.ShapeDtypeStruct((1000, 1000), jnp.bfloat16)] * 5
    merge = jax.jit(lambda base, *tuned: editing.ties_merge(base, tuned))
    memory = merge.lower(model, model, model).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            model(0) | {"w": np.ones(4)},
            r"leaf \['w'\]: expected .*\(3,\), got .*\(4,\)",
        ),
        (model(0) | {"w": np.ones(3, int)}, r"leaf \['w'\].*got other data"),
        (model(0) | {"more": np.ones(3)}, r"leaf \['more'\]: expected none"),
    ],
)
def test_a_different_structure_names_the_leaf(other, message):
    with pytest.raises(ValueError, match=rf"models\[1\].*{message}"):
        editing.average([model(0), other])


def test_matching_undoes_a_permutation_of_an_mlp():
    rng = np.random.default_rng(0)
    shapes = eqx.filter_eval_shape(eqx.nn.MLP, 9, 9, 6, 2, key=KEY)
    a = jax.tree.map(
        lambda x: rng.normal(size=x.shape).astype("f4") if hasattr(x, "shape") else x,
        shapes,
    )
    orders = [np.arange(9), rng.permutation(6), rng.permutation(6), np.arange(9)]
    moved = [
        (x.weight[np.ix_(orders[i + 1], orders[i])], x.bias[orders[i + 1]])
        for i, x in enumerate(a.layers)
    ]
    b = eqx.tree_at(lambda m: jax.tree.leaves(m.layers), a, jax.tree.leaves(moved))
    found = editing.match_weights(a, b)
    chex.assert_trees_all_equal(*(eqx.filter(x, eqx.is_array) for x in (found, a)))


def test_the_curve_of_a_double_well():
    curve = editing.merge_curve(
        lambda w: (w * w - 1) ** 2 + 0.1 * w,
        np.float32(-1),
        np.float32(1),
        num_points=5,
    )
    assert_close(curve.losses, [-0.1, 0.5125, 1, 0.6125, 0.1])
    assert_close(curve[2:], (1, -1, -1.1))


def test_cka_matches_its_kernel_form():
    x, y = np.random.default_rng(0).normal(5, size=(2, 7, 3))
    k, m = ((np.eye(7) - 1 / 7) @ z @ z.T @ (np.eye(7) - 1 / 7) for z in (x, y))
    expected = (k * m).sum() / np.linalg.norm(k) / np.linalg.norm(m)
    assert_close(editing.linear_cka(1e15 * x, 1e-15 * y), expected)


def test_the_noise_trace_survives_a_large_mean_gradient():
    x = np.random.default_rng(0).normal(1e4, size=(23, 3)).astype("f4")
    found = editing.gradient_noise_trace(jnp.dot, np.ones(3, "f4"), x, chunk_size=5)
    assert_close(found, np.trace(np.cov(x.T)), 1e-3)


def test_sgd_settles_at_a_quarter_of_the_noise_scale_and_merging_halves_that():
    size, batch = 2000, 4
    rate = editing.learning_rate_for_noise_scale(20.0, batch, 0.5, size)
    assert_close(editing.effective_noise_scale(rate, batch, 0.5, size), 20)

    def loss(w, key):
        return w @ w / 2 + w @ jax.random.normal(key, (size,)) / batch**0.5

    merged, (a, b) = editing.branch_and_merge(
        loss,
        optax.sgd(float(rate), 0.5),
        np.ones(size, "f4"),
        trunk_steps=50,
        branch_steps=150,
        key=KEY,
    )
    found = [np.sum(np.square(w)) / 2 for w in (a, b, merged)]
    np.testing.assert_allclose(found, [5, 5, 2.5], 0.1)


def test_models_with_different_activations_are_refused():
    a, b = (eqx.nn.MLP(1, 1, 1, 1, f, key=KEY) for f in (jax.nn.relu, jnp.tanh))
    with pytest.raises(ValueError, match=r"\.activation: .* relu, got .* tanh"):
        editing.interpolate(a, b)


def test_matching_with_no_axes_is_refused():
    with pytest.raises(ValueError, match="axes must name some units"):
        editing.match_weights(np.ones(2), np.ones(2), {})


@pytest.mark.parametrize(
    "merge",
    [
        lambda a, b, _: editing.interpolate(a, b, 0.3),
        lambda *models: editing.average(models),
        lambda base, *tuned: editing.task_arithmetic(base, tuned, 0.3),
        lambda base, *tuned: editing.ties_merge(base, tuned, density=1.0),
    ],
)
def test_entries_on_which_the_models_agree_keep_their_bits(merge):
    shared = np.r_[np.random.default_rng(0).normal(size=200), -np.inf, -0.0]
    models = [np.r_[shared, x].astype("f4") for x in (1, 2, 4)]
    found = np.asarray(merge(*models))
    assert found[:-1].tobytes() == models[0][:-1].tobytes()
    assert 1 < found[-1] < 4


def test_equal_models_still_have_derivatives_and_refuse_a_negative_weight():
    x = jnp.ones(())
    assert_close(jax.grad(editing.interpolate, (0, 1))(x, x, 0.3), (0.7, 0.3))
    assert np.isnan(editing.average([x, x], jnp.array([2.0, -1.0])))


def test_a_static_field_or_a_class_that_differs_is_named():
    a, b = ({"norm": [eqx.nn.LayerNorm(2, eps=x)]} for x in (0.1, 0.2))
    with pytest.raises(ValueError, match=r"\['norm'\]\[0\].eps: expected 0.1, got 0.2"):
        editing.interpolate(a, b)
    with pytest.raises(ValueError, match=r"\['norm'\]: expected list, got tuple"):
        editing.interpolate(a, {"norm": tuple(a["norm"])})
