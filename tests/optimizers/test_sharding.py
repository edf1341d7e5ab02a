"""What travels between devices, Flax's annotations, and a whole training run."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxopt_suite import optimizers
from tests.optimizers.oracles import noise
from tests.optimizers.traffic import collectives
from tests.support import assert_close, load_example

pytestmark = pytest.mark.devices
both_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])

LAYERS, ROWS, SIDE, RANK = 4, 256, 128, 8
LAYOUT = optimizers.Layout(stacked=True)
SHARD, FACTOR, SCORES = (4 * LAYERS * n for n in (ROWS * SIDE // 4, ROWS * RANK, SIDE))
BY_ROWS, BY_COLUMNS = PartitionSpec(None, "d"), PartitionSpec(None, None, "d")


def step(optimizer, kind, spec):
    """Holds a step to the one on one device, and returns it with its arguments."""
    whole, update = noise((ROWS, SIDE), LAYERS), jax.jit(optimizer.update)
    mesh = jax.make_mesh((4,), ("d",), axis_types=(kind,))
    leaf = jax.device_put(whole, NamedSharding(mesh, spec))
    arguments = leaf, optimizer.init(leaf), leaf
    found = update(*arguments)[0]
    assert found.sharding.is_equivalent_to(leaf.sharding, 3)
    assert_close(found, update(whole, optimizer.init(whole), whole)[0], 1e-3)
    return update, *arguments


def nbytes(optimizer, kind, spec):
    return sum(x.nbytes for x in collectives(*step(optimizer, kind, spec)))


@both_kinds
@pytest.mark.parametrize(
    ("spec", "dense"), [(BY_ROWS, 0), (BY_COLUMNS, SHARD), (PartitionSpec(), 0)]
)
def test_trion_shares_the_layers_and_sends_their_factors(kind, spec, dense):
    update, *arguments = step(
        optimizers.trion(1.0, rank=RANK, layout=LAYOUT), kind, spec
    )
    sent = sum(x.nbytes for x in collectives(update, *arguments))
    dense *= 2 if kind == AxisType.Auto else 1  # there the momentum also travels back
    assert sent == SCORES + 2 * FACTOR + dense
    # Newton-Schulz has the Gram matrix of one layer on a device, not of all four.
    text = update.lower(*arguments).compile().as_text()
    assert f"{RANK},{RANK}]" in text
    assert f"f32[{LAYERS},{RANK},{RANK}]" not in text


@pytest.mark.parametrize(
    "settings", [{}, {"update_every": 9}, {"error_feedback": "int4"}, {"method": "fft"}]
)
def test_dct_adamw_sends_only_the_scores_of_a_leaf_sharded_by_rows(settings):
    optimizer = optimizers.dct_adamw(1.0, rank=RANK, layout=LAYOUT, **settings)
    assert nbytes(optimizer, AxisType.Explicit, BY_ROWS) == SCORES


@pytest.mark.parametrize("spec", [BY_COLUMNS, PartitionSpec("d")])
@pytest.mark.parametrize("name", ["dct_adamw", "demo"])
def test_no_leaf_is_gathered(name, spec):
    settings = {"rank": RANK} if name == "dct_adamw" else {"post": "identity"}
    optimizer = getattr(optimizers, name)(1.0, layout=LAYOUT, **settings)
    assert nbytes(optimizer, AxisType.Auto, spec) < 1.5 * SHARD


@pytest.mark.parametrize("name", ["demo", "muon_cwd", "dct_adamw"])
def test_accumulation_keeps_the_sharding_on_auto_axes(name):
    settings = {"demo": {"post": "muon"}, "dct_adamw": {"rank": RANK}}.get(name, {})
    inner = getattr(optimizers, name)(1.0, layout=LAYOUT, **settings)
    optimizer = optax.MultiSteps(inner, 2)
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    leaf = jax.device_put(noise((16, 48), LAYERS), NamedSharding(mesh, BY_COLUMNS))
    state = optimizer.init(leaf)
    found = jax.jit(optimizer.update)(leaf, state, leaf)
    for new, old in zip(*map(jax.tree.leaves, (found, (leaf, state))), strict=True):
        assert old.ndim < 3 or new.sharding.is_equivalent_to(old.sharding, 3)


def test_an_eager_step_on_a_mesh_of_two_kinds_of_axes():
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto))
    whole, optimizer = noise((8,), 16), optimizers.trion(1.0, rank=2)
    leaf = jax.device_put(whole, NamedSharding(mesh, PartitionSpec("a", "b")))
    found = optimizer.update(leaf, optimizer.init(leaf), leaf)[0]
    assert found.sharding == leaf.sharding
    assert_close(found, optimizer.update(whole, optimizer.init(whole), whole)[0], 1e-3)


@both_kinds
@pytest.mark.parametrize("name", ["dct_adamw", "scrapl"])
def test_the_state_of_an_annotated_nnx_model_is_sharded(kind, name):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    tx = optimizers.scrapl(0.1, 2)
    if name == "dct_adamw":
        tx = optax.MultiSteps(
            optimizers.dct_adamw(0.1, rank=6, error_feedback="int8"), 1
        )

    @nnx.jit
    def build():
        init = nnx.with_partitioning(
            nnx.initializers.lecun_normal(),
            ("width", "hidden"),
            sharding_rules=(("width", "d"), ("hidden", None)),
        )
        model = nnx.Linear(32, 256, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def advance(model, optimizer):
        optimizer.update(model, nnx.state(model), path=0)

    def share(state):
        leaves = jax.tree.leaves(state)
        local = sum(x.addressable_data(0).nbytes for x in leaves)
        return local / sum(x.nbytes for x in leaves)

    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(kind,))):
        model, optimizer = build()
        assert share(optimizer.opt_state) < 0.26
        advance(model, optimizer)
        assert share(optimizer.opt_state) < 0.26
        params = nnx.state(model)  # with its annotations, which the state's differ from
        updates, state = jax.jit(tx.update)(params, tx.init(params), params, path=0)
        assert share((updates, state)) < 0.26


@pytest.mark.parametrize("name", ["trion", "dct_adamw", "muon_cwd", "demo"])
def test_the_example_trains_under_fsdp_as_on_one_device(name):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    example = load_example("optimizers/sharded_training")
    corpus = load_example("optimizers/_char_mlp").load_corpus(None)
    ((one, four),) = example.experiment(corpus, [name], 4).values()
    assert one.losses[-1] < 0.99 * one.losses[0]
    np.testing.assert_allclose(four.losses, one.losses, rtol=2**-7)  # bfloat16's eps
    assert four.bytes_on_a_device < 1.1 * one.bytes_on_a_device / 4


def test_trion_gives_back_a_momentum_that_is_split_by_its_short_side():
    with jax.set_mesh(jax.make_mesh((4,), ("fsdp",), (AxisType.Auto,))):
        params = jax.device_put(np.ones((32, 16), "f4"), jax.P(None, "fsdp"))
        optimizer = optimizers.scale_by_trion(rank=4)
        _, state = jax.jit(optimizer.update)(params, optimizer.init(params))
    assert state.mu.sharding.is_equivalent_to(params.sharding, 2)


@pytest.mark.parametrize("names", [("fsdp", None), (None, "fsdp")])
def test_linen_finds_the_sharding_of_a_low_rank_state(names):
    nn = pytest.importorskip("flax.linen")
    mesh = jax.make_mesh((4,), ("fsdp",), (AxisType.Auto,))
    whole = {"kernel": nn.Partitioned(np.ones((32, 64), "f4"), names)}
    params = jax.device_put(whole, nn.get_sharding(whole, mesh))
    optimizer = optimizers.scale_by_dct_adam(8)
    shardings = nn.get_sharding(jax.eval_shape(optimizer.init, params), mesh)
    state = jax.jit(optimizer.init, out_shardings=shardings)(params)
    step = jax.jit(optimizer.update, out_shardings=(None, shardings))
    updates, state = step(params, state)
    assert state.mu["kernel"].value.addressable_data(0).shape == (16, 8)
    assert_close(updates, optimizer.update(whole, optimizer.init(whole))[0], 1e-4)
