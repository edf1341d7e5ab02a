import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

from jaxopt_suite import optimizers, pretrained
from jaxopt_suite.optimizers import Layout
from tests.compatibility import layouts
from tests.optimizers.oracles import descend, noise
from tests.support import assert_close

FACTORIES = {
    "trion": lambda **x: optimizers.trion(0.1, rank=2, **x),
    "dct_adamw": lambda **x: optimizers.dct_adamw(0.1, rank=2, **x),
    "muon_cwd": lambda **x: optimizers.muon_cwd(0.1, weight_decay=0.1, **x),
    "demo": lambda **x: optimizers.demo(0.1, top_k=3, post="muon", **x),
}
each_factory = pytest.mark.parametrize("factory", FACTORIES.values(), ids=FACTORIES)


def shaped(shapes):
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, "float32"),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def moments(params, layout=None, **settings):
    core = optimizers.scale_by_dct_adam(2, layout=layout, **settings)
    return jax.tree.map(np.shape, jax.eval_shape(core.init, params).mu)


@each_factory
def test_stacked_layers_step_as_they_would_one_by_one(factory):
    layers = {"query": noise((2, 8, 2, 3), 2), "scale": noise((2, 8), 2, 1)}
    found = descend(factory(layout=Layout(stacked="blocks")), {"blocks": layers})[0]
    second = {"query": layers["query"][:, 1].reshape(2, 8, 6)}
    expected = descend(factory(), second | {"scale": layers["scale"][:, 1]})[0]
    expected["query"] = expected["query"].reshape(8, 2, 3)
    assert_close(jax.tree.map(lambda x: x[1], found["blocks"]), expected, 1e-3)


def test_names_mark_stacks_within_stacks_and_embeddings():
    blocks = {"experts": (3, 4, 8, 16), "huge": (3, 8, 40_000), "norm": (3, 8)}
    params = {"model": {"blocks": blocks}, "a/embed": (50, 8), "words": (32_000, 8)}
    layout = Layout(stacked=["model.blocks", "experts"], embeddings="embed")
    blocks = {"experts": (3, 4, 16, 2), "huge": (3, 40_000, 2), "norm": (3, 8)}
    assert moments(shaped(params), layout) == params | {"model": {"blocks": blocks}}


@pytest.mark.parametrize(
    ("layout", "shape", "expected"),
    [
        ("flax", (1024, 16, 64), (1024, 2)),
        ("flax", (16, 64, 1024), (1024, 2)),
        ("flax", (768, 2, 2048), (4096, 2)),  # a gate beside its up projection
        ("flax", (1024, 3, 16, 64), (3072, 2)),
        ("flax", (3, 3, 4096, 512), (36_864, 2)),  # no vocabulary
        ("flax", (32, 1024, 4096), (32_768, 2)),
        (Layout(stacked=True), (32, 1024, 16, 64), (32, 1024, 2)),
        (Layout("equinox", stacked=True), (32, 64, 8, 3, 3), (32, 72, 2)),
    ],
)
def test_kernels_are_read_as_their_matrices(layout, shape, expected):
    assert moments(shaped(shape), layout) == expected


def attention(width, heads, size, bias=True, layers=()):
    def layer(inputs, outputs):
        kernel = {"kernel": (*layers, *inputs, *outputs)}
        return kernel | ({"bias": (*layers, *outputs)} if bias else {})

    inward = dict.fromkeys(("query", "key", "value"), layer([width], [heads, size]))
    return inward | {"out": layer([heads, size], [width])}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("sides", [(64, 4, 16), (32, 4, 32), (32, 4, 64), (8, 8, 8)])
@pytest.mark.parametrize("layout", ["flax", Layout(stacked=()), Layout(stacked=True)])
def test_attention_is_read_whatever_its_heads(layout, sides, bias):
    layers = (3,) if layout == Layout(stacked=True) else ()
    shapes = attention(*sides, bias, layers)
    matrix = {"kernel": (*layers, max(sides[0], sides[1] * sides[2]), 2)}
    assert moments(shaped(shapes), layout) == {k: x | matrix for k, x in shapes.items()}


@each_factory
@pytest.mark.parametrize("layout", [None, "flax"])
def test_biases_and_scales_are_no_matrices(factory, layout, capsys):
    shapes = {
        "flax": {"bias": (4, 8), "scale": (4, 8)},
        "equinox": {"bias": (4, 8), "weight": (4, 8)},
        "factors": {"a": (8, 4), "b": (4, 8)},
    }
    optimizers.print_layout(factory(layout=layout), shaped(shapes))
    rows = capsys.readouterr().out.splitlines()[1:-1]
    matrices = [row.split()[0] for row in rows if " - " not in row]
    assert matrices == ["factors.a", "factors.b"]


def test_a_bias_shows_the_outputs_of_its_kernel():
    shapes = {"w": (16, 4, 32), "b": (4, 32)}
    assert moments(shaped(shapes), "flax") == shapes | {"w": (128, 2)}
    shapes = {"kernel": (32, 4, 8), "bias": (8,)}
    assert moments(shaped(shapes), "flax") == shapes | {"kernel": (128, 2)}


def test_named_axes_give_attention_the_state_of_the_first_release():
    found = moments(shaped(attention(32, 4, 16)), layouts.last_axis)
    assert found["query"] == {"kernel": (128, 2), "bias": (16, 2)}


@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "consistent_rms": 0.2}])
def test_adaptive_muon_has_a_dual_norm_for_each_layer(settings):
    settings = settings | {"adaptive": True}
    grads = {"w": noise((2, 4, 6), 2), "b": noise((2, 6), 2, 1)}
    ours = optimizers.muon_cwd(0.1, layout=Layout(stacked=True), **settings)
    second = jax.tree.map(lambda x: x[:, 1], grads)
    expected = descend(optax.contrib.muon(0.1, **settings), second)[0]
    assert_close(jax.tree.map(lambda x: x[1], descend(ours, grads)[0]), expected, 1e-3)


@pytest.mark.parametrize(
    ("layout", "shapes"),
    [
        ("flax", {"kernel": (64, 32, 16), "bias": (64, 16)}),
        ("flax", {"kernel": (64, 32, 16)}),
        ("flax", {"kernel": (4, 16, 64)}),
        ("flax", {"kernel": (64, 4, 16), "bias": (64, 16)}),
        ("flax", {"kernel": (32, 32, 16), "bias": (32, 16)}),
        ("flax", attention(64, 4, 16, layers=(4,))),
        ("equinox", {"weight": (64, 32, 16), "bias": (64, 32)}),
    ],
)
def test_a_stack_does_not_pass_for_a_kernel(layout, shapes):
    with pytest.raises(ValueError, match=rf"Layout\('{layout}', stacked=True\)"):
        moments(shaped(shapes), layout)


def test_naming_one_stack_leaves_the_check_on_for_others():
    params = shaped({"enc": {"w": (6, 8, 16)}, "dec": {"w": (12, 8, 16)}})
    with pytest.raises(ValueError, match=r"67%.*dec\.w \(12, 8, 16\)\. Add 'dec'"):
        moments(params, Layout(stacked="enc"))
    assert moments(params, Layout(stacked="enc", kernels="dec"))["dec"]["w"] == (96, 2)
    params = shaped({"blocks": {"experts": {"w": (3, 6, 8, 16)}, "norm": (3, 8)}})
    with pytest.raises(ValueError, match=r"Add 'blocks\.experts'"):
        moments(params, Layout(stacked="blocks"))


def test_demo_takes_stacks_with_no_layout_unless_it_orthogonalises():
    state = jax.eval_shape(optimizers.demo(0.1).init, shaped(STACKED))
    assert jax.tree.map(np.shape, state[0].mu) == STACKED


STACKED = {
    "embed": (64, 64),
    "layers": {
        "up": {"kernel": (4, 64, 256), "bias": (4, 256)},
        "down": {"kernel": (4, 256, 64)},
        "query": {"kernel": (4, 64, 4, 16)},
    },
}


@each_factory
@pytest.mark.parametrize("layout", [None, "flax", "equinox"])
def test_layers_that_may_be_stacked_are_refused_by_name(factory, layout):
    message = r"layers\.down\.kernel \(4, 256, 64\).*Layout\(.*stacked='layers'\)"
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(factory(layout=layout).init, shaped(STACKED))


def test_kernels_that_show_what_they_are_need_no_more_than_their_axes():
    flax = {
        "image": {"kernel": (3, 3, 16, 32)},
        "sound": {"kernel": (5, 64, 32), "bias": (32,)},
        "query": {"kernel": (64, 4, 16)},
    }
    for name, layer in flax.items():
        assert moments(shaped({name: layer}), "flax")[name]["kernel"][-1] == 2
        with pytest.raises(ValueError, match="layout must say"):
            moments(shaped({name: layer}))
    assert moments(shaped({"conv": (32, 16, 5)}), "equinox") == {"conv": (80, 2)}
    assert moments(shaped({"conv": (5, 64, 32)}), Layout(stacked=())) == {
        "conv": (320, 2)
    }
    few = {"conv": (5, 8, 8), "dense": (64, 64)}
    assert moments(shaped(few)) == few | {"dense": (64, 2)}
    assert moments(shaped(STACKED), low_rank_mask=False) == STACKED


class Model(eqx.Module):
    blocks: jax.Array
    table: jax.Array
    head: None = None

    parameter_layout = Layout(stacked="blocks", embeddings=("table", "head"))


@pytest.mark.parametrize("layout", [None, "equinox", Layout(stacked="blocks")])
def test_a_model_declares_its_layout_wherever_it_stands(layout):
    params = {"model": Model(*shaped([(3, 8, 16), (9, 8)])), "value": shaped((8, 4))}
    found = moments(params, layout)
    assert (found["model"].blocks, found["model"].table) == ((3, 16, 2), (9, 8))
    assert found["value"] == (8, 2)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_our_language_models_need_no_layout(kind):
    def make():
        return pretrained.random_language_model(kind, key=jax.random.key(0))

    model = jax.eval_shape(make)
    found, (layers, width, hidden) = moments(model), model.blocks.up.weight.shape
    assert found.blocks.up.weight == (layers, hidden, 2)
    assert found.blocks.mlp_norm.weight == (layers, width)
    assert found.embedding == model.embedding.shape


def test_a_name_may_be_hidden_by_a_mask():
    core = optimizers.scale_by_dct_adam(2, layout=Layout(embeddings="embed"))
    masked = optax.masked(core, {"embed": False, "w": True})
    state = jax.eval_shape(masked.init, shaped({"embed": (9, 8), "w": (8, 8)}))
    assert state.inner_state.mu["w"].shape == (8, 2)


def test_wrong_layouts_are_refused():
    params = shaped({"blocks": {"w": (3, 8, 8), "gate": ()}})
    with pytest.raises(ValueError, match=r"stacked must.*'block'.*blocks\.w"):
        moments(params, Layout(stacked="block"))
    with pytest.raises(ValueError, match=r"stacked must.*blocks\.gate of shape \(\)"):
        moments(params, Layout(stacked="blocks"))
    with pytest.raises(TypeError, match=r"embeddings must.*got"):
        Layout(embeddings=[1])
    with pytest.raises(ValueError, match="layout must be None with muon_weight"):
        optimizers.muon_cwd(
            0.1, layout="flax", muon_weight_dimension_numbers=MuonDimensionNumbers()
        )


def test_the_payload_of_stacked_layers_has_their_own_tiles():
    layers, settings = noise((6, 5), 2), {"top_k": 3, "layout": Layout(stacked=True)}
    payload = optimizers.demo_compress(layers, **settings)
    assert_close(payload, optimizers.demo_compress(list(layers), top_k=3))
    assert optimizers.demo_payload_bytes(layers, **settings) == 2 * 3 * 6
    found = optimizers.demo_decompress(payload, layers, **settings)
    expected = optimizers.demo_decompress(payload, list(layers), top_k=3)
    assert_close(found, np.stack(expected))


@pytest.mark.parametrize(
    ("name", "matrix", "table"),
    [
        ("dct_adamw", "dct_adam 3 x (8, 16) 2 2,328", "adam - - 864"),
        ("muon_cwd", "muon 3 x (8, 16) 8 3,072", "adam - - 864"),
        (
            "demo",
            "demo, tiles 8 x 16 + muon 3 x (8, 16) 8 3,072",
            "demo, tiles 9 x 8 + sign - - 576",
        ),
    ],
)
def test_the_table_looks_inside_wrappers(name, matrix, table, capsys):
    model = Model(*shaped([(3, 8, 16), (9, 8)]))
    optimizer = optax.MultiSteps(optax.chain(optax.clip(1), FACTORIES[name]()), 2)
    optimizers.print_layout(optimizer, model)
    assert [" ".join(x.split()) for x in capsys.readouterr().out.splitlines()[1:]] == [
        f"blocks (3, 8, 16) {matrix}",
        f"table (9, 8) {table}",
        f"total {optimizers.state_bytes(optimizer, model):,}",
    ]


@pytest.mark.parametrize("name", ["trion", "dct_adamw", "demo"])
def test_mu_dtype_is_for_storage_alone(name):
    grads = {"w": noise((8, 6), 1), "b": noise((6,), 1)}
    found, (state, *_) = descend(FACTORIES[name](mu_dtype=jnp.bfloat16), grads)
    expected, (full, *_) = descend(FACTORIES[name](), grads)
    assert {x.dtype.name for x in state.mu.values()} == {"bfloat16"}
    assert_close(found, expected)
    assert_close(state.mu, full.mu, 2**-8)


@pytest.mark.parametrize("layout", [None, "flax"])
def test_a_stack_that_its_vectors_show_is_refused_whatever_else_there_is(layout):
    dense = {"kernel": (4, 16, 32), "bias": (4, 32)}
    experts = {"experts": {"kernel": (8, 8, 16, 32)}, "norm": {"scale": (8, 16)}}
    unnamed = {"norm": (8, 16), "experts": (8, 8, 16, 32)}
    for blocks in dense, experts, unnamed, {"up": (6, 16, 32), "down": (6, 32, 16)}:
        with pytest.raises(ValueError, match="stacked='blocks'"):
            moments(shaped({"embed": (30_522, 16), "blocks": blocks}), layout)


def test_a_layout_reads_a_leaf_named_weight_as_equinox_does():
    shapes = {"blocks": {"weight": (3, 64, 8, 5), "kernel": (3, 5, 8, 64)}}
    found = moments(shaped(shapes), Layout(stacked="blocks", kernels="blocks"))
    assert found == {"blocks": {"weight": (3, 64, 2), "kernel": (3, 64, 2)}}


def test_layers_along_another_axis_are_refused():
    shapes = {"layers": {"up": (16, 6, 32), "down": (32, 6, 16)}}
    with pytest.raises(ValueError, match="one leading axis"):
        moments(shaped(shapes), Layout(stacked="layers"))


def test_a_stack_needs_no_subtree_to_be_refused():
    flat = {"embed": (8192, 16), "up": (6, 16, 64), "norm": (6, 16)}
    for shapes, layout in (flat, None), ({"weight": (6, 32, 32, 3, 3)}, "equinox"):
        with pytest.raises(ValueError, match="stacked layers or kernels"):
            moments(shaped(shapes), layout)


def test_a_named_vocabulary_leaves_other_long_sides_to_the_matrices():
    shapes = {"embed": (50_000, 8), "head": (8, 50_000), "up": (4608, 36_864)}
    found = moments(shaped(shapes), Layout(embeddings="embed"))
    assert found == shapes | {"up": (36_864, 2)}


def test_many_wide_matrices_are_no_vocabularies():
    shapes = dict.fromkeys("abcd", (8192, 32_768))
    with pytest.raises(ValueError, match="which leaves are embeddings"):
        moments(shaped(shapes), "flax")


def test_the_advice_names_every_unclear_leaf():
    experts = {"router": (16, 8), "up": (8, 16, 64), "down": (8, 64, 16)}
    with pytest.raises(ValueError, match=r"stacked=\('moe.down', 'moe.up'\)"):
        moments(shaped({"moe": experts}), None)
