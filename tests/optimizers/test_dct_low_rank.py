import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

from jaxopt_suite import optimizers
from jaxopt_suite.optimizers._trion import dequantize_rows, quantize_rows
from tests.optimizers import oracles
from tests.optimizers.oracles import descend, gradients, noise
from tests.support import assert_close

both_paths = pytest.mark.parametrize("method", ["matmul", "fft"])


def described(tree):
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)


@both_paths
def test_the_values_of_the_authors_code(method):
    grads = gradients((4, 3), 3)
    state = descend(optimizers.scale_by_trion(2, method=method), grads)[1]
    momentum = [
        [1.74461, 0.27833, 0.49359],
        [-0.38605, -2.79834, 1.39554],
        [0.52072, 0.48912, -1.63718],
        [1.09422, -0.72406, -0.64418],
    ]
    np.testing.assert_allclose(state.mu, momentum, atol=1e-5)
    adam = optimizers.dct_adamw(0.1, rank=2, error_feedback="full", method=method)
    params = [
        [-0.26186, -0.05484, -0.03010],
        [0.21664, 0.19190, -0.01512],
        [-0.10302, -0.07828, 0.12874],
        [-0.25340, -0.04638, -0.02164],
    ]
    np.testing.assert_allclose(descend(adam, grads)[0], params, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "scaling", "tall", "wide"),
    [
        ("matmul", "muon", 1, 1.5**0.5),
        ("fft", "spectral", 1.5**-0.5, 1.5**0.5),
        ("auto", "adam", 0.2 * 48**0.5, 0.2 * 48**0.5),
    ],
)
def test_trion_follows_its_rule_on_tall_and_wide_matrices(method, scaling, tall, wide):
    grads = noise((48, 32), 20)
    total, momentum = oracles.trion(grads, 8)
    core = optimizers.scale_by_trion(8, method=method, scaling=scaling)
    found, state = descend(core, (grads, grads.mT))
    assert_close(found, (tall * total, wide * total.T), 1e-4)
    assert_close(state.mu, (momentum, momentum.T))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("matmul", {}),
        ("fft", {"error_feedback": "full"}),
        ("matmul", {"error_feedback": "full", "update_every": 3}),
        ("fft", {"residual": "frugal"}),
        ("matmul", {"residual": "fira", "update_every": 4}),
    ],
)
def test_dct_adam_follows_its_rule(method, settings):
    grads = noise((48, 31), 20)
    core = optimizers.scale_by_dct_adam(8, method=method, **settings)
    expected = oracles.dct_adam(grads, 8, **settings)
    assert_close(descend(core, grads.mT)[0], expected.T, 1e-3)


@pytest.mark.parametrize(("feedback", "tolerance"), [("int8", 0.01), ("int4", 0.15)])
def test_a_quantised_buffer_tracks_the_full_one(feedback, tolerance):
    # Columns of distinct sizes, so that the quantiser's error changes no selection.
    grads = (noise((400, 7), 3) * 1.3 ** np.arange(7)) @ oracles.basis(7).T
    core = optimizers.scale_by_dct_adam(2, eps=10.0, error_feedback=feedback)
    full = optimizers.scale_by_dct_adam(2, eps=10.0, error_feedback="full")
    found, expected = (descend(x, grads.astype(np.float32))[0] for x in (core, full))
    assert 0 < np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


def test_at_full_rank_nothing_is_discarded():
    grads, q = noise((6, 5), 5), oracles.basis(5)
    adam = descend(optax.adam(0.1), (grads @ q).astype(np.float32))[0]
    found = descend(optimizers.dct_adamw(0.1, rank=99, residual="frugal"), grads)[0]
    assert_close(found, adam @ q.T, 1e-4)
    state = descend(optimizers.scale_by_trion(1.0, scaling="none"), grads)[1]
    assert_close(state.mu, np.tensordot(0.95 ** np.arange(5, 0, -1), grads, 1))


@both_paths
def test_frugal_takes_no_sign_of_rounding_errors(method):
    grads = np.repeat(noise((40, 1), 1), 30, -1)  # frequency 0 alone
    core = optimizers.scale_by_dct_adam(1, residual="frugal", method=method)
    assert_close(descend(core, grads)[0], np.sign(grads[0]) / 30**0.5, 1e-4)


def test_l2_selects_the_best_subset():
    grads, q = noise((9, 7), 1) ** 3, oracles.basis(7)
    columns = descend(optimizers.scale_by_dct_adam(3, norm="l2"), grads)[1].columns

    def error(subset):
        return ((grads[0] - grads[0] @ q[:, subset] @ q[:, subset].T) ** 2).sum()

    best = min(map(list, itertools.combinations(range(7), 3)), key=error)
    assert columns.tolist() == best
    assert error(best) <= (1 - 3 / 7) * (grads**2).sum()


@both_paths
def test_kernels_fold_and_stacked_layers_are_mapped_over(method):
    kernel, layers = noise((2, 3, 2, 5), 3), noise((9, 2, 6), 3, seed=1)
    grads = {"flax": kernel, "equinox": np.moveaxis(kernel, -1, 1), "stack": layers}
    layout = {
        "flax": MuonDimensionNumbers((0, 1, 2), -1),
        "equinox": MuonDimensionNumbers((1, 2, 3), 0),
        "stack": MuonDimensionNumbers(0, 2),
    }
    core = optimizers.scale_by_dct_adam(2, layout=layout, method=method)
    found = descend(core, grads)[0]
    folded = oracles.dct_adam(kernel.reshape(3, 12, 5), 2).reshape(kernel.shape[1:])
    stack = np.stack([oracles.dct_adam(layers[:, :, i], 2) for i in range(2)], 1)
    expected = {"flax": folded, "equinox": np.moveaxis(folded, -1, 0), "stack": stack}
    assert_close(found, expected, 1e-4)


def test_the_named_layouts_agree_on_a_kernel():
    kernel = noise((2, 2, 9), 2)  # 4 inputs and 9 outputs
    expected = 1.5 * oracles.trion(kernel.reshape(2, 4, 9).mT, 2)[0].reshape(9, 2, 2)
    core = optimizers.scale_by_trion(2, layout="flax")
    assert_close(np.moveaxis(descend(core, kernel)[0], -1, 0), expected, 1e-4)
    core = optimizers.scale_by_trion(2, layout="equinox")
    assert_close(descend(core, np.moveaxis(kernel, -1, 1))[0], expected, 1e-4)


def test_masked_matrices_and_vectors_get_adamw_at_its_own_rate():
    model = eqx.nn.MLP(3, 2, 5, 1, key=jax.random.key(0))
    grads = jax.tree.map(lambda x: noise(x.shape, 3), eqx.filter(model, eqx.is_array))
    mask = jax.tree.map(lambda x: x.shape[1] == 5, grads)  # a callable module
    optimizer = optimizers.trion(
        0.5, rank=2, weight_decay=0.3, low_rank_mask=mask, adam_learning_rate=0.1
    )
    found = descend(optimizer, grads)[0].layers
    adamw = optax.adamw(0.1, b2=0.95, eps=1e-10, weight_decay=0.3)
    expected = descend(adamw, grads)[0].layers
    assert_close((found[0].bias, found[1]), (expected[0].bias, expected[1]))
    assert not np.allclose(found[0].weight, expected[0].weight, atol=0.01)


def test_the_stored_states():
    shapes = {"wide": (5, 8), "bias": (5,), "vocabulary": (32_000, 2)}
    params = {k: jax.ShapeDtypeStruct(shape, "bfloat16") for k, shape in shapes.items()}
    adam = {"bias": "float32[5]", "vocabulary": "float32[32000, 2]"}
    unused = dict.fromkeys(adam)
    core = optimizers.scale_by_dct_adam(0.4, error_feedback="int4")
    assert described(jax.eval_shape(core.init, params))._asdict() == {
        "count": "int32[]",
        "mu": adam | {"wide": "float32[8, 2]"},
        "nu": adam | {"wide": "float32[8, 2]"},
        "columns": unused | {"wide": "int32[2]"},
        "error": unused | {"wide": "uint8[8, 3]"},
        "error_range": unused | {"wide": "float32[8, 2]"},
    }
    state = jax.eval_shape(optimizers.scale_by_trion(2).init, params)
    assert described(state)._asdict() == {
        "count": "int32[]",
        "mu": adam | {"wide": "float32[5, 8]"},
        "nu": adam | {"wide": None},
    }


@pytest.mark.parametrize(
    ("feedback", "share"),
    [(None, 0.25), ("int4", 0.3125), ("int8", 0.375), ("full", 0.75)],
)
def test_state_bytes(feedback, share):
    leaf = jax.ShapeDtypeStruct((2048, 1024), "float32")
    optimizer = optimizers.dct_adamw(0.1, rank=256, error_feedback=feedback)
    found = optimizers.state_bytes(optimizer, leaf) / (8 * 2048 * 1024)
    assert share < found < share + 0.002


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("residual", {"residual": "fira", "error_feedback": "full"}),
        ("layout", {"layout": {"w": MuonDimensionNumbers(0, 2)}}),
        ("layout", {"layout": {"w": MuonDimensionNumbers(1, -1)}}),
        ("layout", {"layout": {"w": (0, 1)}}),
        ("low_rank_mask", {"low_rank_mask": {"other": True}}),
        ("low_rank_mask", {"low_rank_mask": {"w": "adam"}}),
    ],
)
def test_settings_that_do_not_fit_are_refused(name, settings):
    with pytest.raises((ValueError, TypeError), match=f"{name} must.*got"):
        optimizers.dct_adamw(0.1, rank=2, **settings).init({"w": np.ones((3, 3))})


def test_a_complex_leaf_is_refused():
    with pytest.raises(TypeError, match=r"params\['w'\] must hold real"):
        optimizers.trion(0.1, rank=2).init({"w": np.ones((3, 3), complex)})


@pytest.mark.parametrize(("bits", "width"), [(8, 301), (4, 151)])
def test_quantised_rows_are_within_half_a_level(bits, width):
    x = np.stack([np.linspace(-2, 5, 301), np.full(301, 3.0), np.zeros(301)])
    x = np.random.default_rng(0).permuted(x, axis=1).astype(np.float32)
    codes, ends = jax.jit(quantize_rows, static_argnums=1)(x, bits)
    found = np.asarray(dequantize_rows(codes, ends, bits, 301))
    assert (codes.shape, codes.dtype) == ((3, width), np.uint8)
    assert len(np.unique(found[0])) == 2**bits
    assert abs(found[0] - x[0]).max() <= 0.501 * 7 / (2**bits - 1)
    np.testing.assert_array_equal(found[1:], x[1:])


def test_the_stored_layout_of_four_bit_codes():
    codes, ends = quantize_rows(jnp.array([[0.0, 1, 2, 3, 15]]), 4)
    assert (codes.tolist(), ends.tolist()) == ([[0x30, 0xF1, 0x02]], [[0, 15]])
