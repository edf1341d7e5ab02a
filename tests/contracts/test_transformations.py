"""The T rows, and the E rows as they read for transformations."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tests.contracts.cases import Transformation, row
from tests.support import assert_close, stack, two_devices

SHAPES = {"w": (7, 5), "b": (5,)}
ODD_SHAPES = {"scalar": (), "prime": (13,), "cube": (3, 2, 5), "conv": (2, 3, 3, 2)}


def draw(seed, shapes=SHAPES, dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    return {
        k: jnp.asarray(rng.normal(size=shape), dtype) for k, shape in shapes.items()
    }


def stepper(case, optimizer, **extra_args):
    def step(params, state, grads):
        extra = case.extra_args(grads, params) | extra_args
        updates, state = optimizer.update(grads, state, params, **extra)
        chex.assert_trees_all_equal_shapes(updates, params)
        return optax.apply_updates(params, updates), state

    return step


def train(case, optimizer, params, steps=4, **extra_args):
    """Descends |params|^2 / 2 in a scan, which refuses a state whose type changes."""
    step = stepper(case, optimizer, **extra_args)

    def body(carry, _):
        return step(*carry, carry[0]), None

    return jax.lax.scan(body, (params, optimizer.init(params)), length=steps)[0][0]


def assert_descended(after, before):
    chex.assert_tree_all_finite(after)
    assert optax.tree.norm(after) < optax.tree.norm(before)


@row("E1", Transformation)
def test_e1_jit_vmap_and_shard_map_give_the_eager_result(case):
    optimizer = case.make()
    step = stepper(case, optimizer)

    def run(params, grads):
        return step(*step(params, optimizer.init(params), grads), params)[0]

    samples = (draw(0), draw(1)), (draw(2), draw(3))
    eager = stack(*(run(*sample) for sample in samples))
    spec = PartitionSpec("devices")
    sharded = jax.shard_map(
        jax.vmap(run), mesh=two_devices(), in_specs=spec, out_specs=spec
    )
    for transformed in (jax.vmap(run), sharded):
        assert_close(jax.jit(transformed)(*stack(*samples)), eager, case.tolerance)


@row("E2", Transformation)
def test_e2_float_settings_may_be_traced(case):
    floats = {k: v for k, v in case.settings.items() if type(v) is float}
    floats = {k: v for k, v in floats.items() if k not in case.static_args}
    run = jax.jit(lambda rate, floats: train(case, case.make(rate, **floats), draw(0)))
    assert_close(run(0.01, floats), train(case, case.make(), draw(0)), case.tolerance)


@row("E3", Transformation)
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_e3_updates_have_the_dtype_of_the_parameters(case, dtype):
    params = draw(0, dtype=dtype)
    optimizer = case.make(optax.linear_schedule(0.1, 0.01, 10))
    state = optimizer.init(params)
    extra = case.extra_args(params, params)
    updates, new = jax.eval_shape(
        lambda: optimizer.update(params, state, params, **extra)
    )
    chex.assert_trees_all_equal_dtypes((updates, new), (params, state))


@row("T1", Transformation)
def test_t1_wrappers_that_change_nothing(case):
    params = draw(0)
    expected = train(case, case.make(), params)
    assert_descended(expected, params)
    inject = optax.inject_hyperparams(case.factory, static_args=case.static_args)
    for wrapped in (
        optax.chain(optax.clip_by_global_norm(1e6), case.make()),
        optax.apply_if_finite(case.make(), 3),
        inject(learning_rate=0.01, **case.settings),
        case.make(optax.constant_schedule(0.01)),
    ):
        found = train(case, wrapped, params, unknown_argument=1.0)
        assert_close(found, expected, case.tolerance)


@row("T1", Transformation)
def test_t1_accumulation(case):
    accumulating = optax.MultiSteps(case.make(), 2).gradient_transformation()
    if case.one_batch:
        with pytest.raises(ValueError, match="last micro-batch alone"):
            train(case, accumulating, draw(0))
        return
    found = train(case, accumulating, draw(0), steps=8)
    assert_close(found, train(case, case.make(), draw(0)), case.tolerance)


@row("T1", Transformation)
def test_t1_on_some_leaves(case):
    params, frozen = draw(0), optax.set_to_zero()
    for wrapped in (
        optax.partition(
            {"own": case.make(), "frozen": frozen}, {"w": "own", "b": "frozen"}
        ),
        optax.chain(
            optax.masked(case.make(), {"w": True, "b": False}),
            optax.masked(frozen, {"w": False, "b": True}),
        ),
    ):
        found = train(case, wrapped, params)
        chex.assert_trees_all_equal(found["b"], params["b"])
        assert_descended(found["w"], params["w"])


@row("T2", Transformation)
def test_t2_equinox_models(case):
    model = eqx.nn.MLP(3, 2, 5, 1, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_inexact_array)
    assert_descended(train(case, case.make(), params), params)
    # This mask is itself a callable module.
    mask = jax.tree.map(lambda x: x.ndim == 2, params)
    found = train(case, optax.masked(case.make(), mask), params)
    assert_descended(found.layers[0].weight, params.layers[0].weight)


@row("T2", Transformation)
def test_t2_flax_nnx(case):
    if jax.__version_info__ >= (0, 12):  # flax 0.12.12 imports a name that it dropped
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    from flax import nnx

    model = nnx.Linear(7, 5, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, case.make(), wrt=nnx.Param)
    before = jnp.array(model.kernel[...])

    @nnx.jit
    def step(model, optimizer):
        grads = nnx.grad(lambda model: (model.kernel[...] ** 2).sum())(model)
        pure = nnx.as_pure(grads), nnx.as_pure(nnx.state(model, nnx.Param))
        optimizer.update(model, grads, **case.extra_args(*pure))

    for _ in range(4):
        step(model, optimizer)
    assert_descended(model.kernel[...], before)


@row("T2", Transformation)
def test_t2_leaves_of_any_shape(case):
    params = draw(0, ODD_SHAPES | {"empty": (0,), "no_rows": (0, 3), "row": (1, 11)})
    assert_descended(train(case, case.make(), params), params)


@row("T3", Transformation)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_t3_the_state_keeps_its_type_on_bfloat16_parameters(case, dtype):
    params, grads = draw(0, dtype=jnp.bfloat16), draw(1, dtype=dtype)
    optimizer = case.make(optax.linear_schedule(0.1, 0.01, 10))
    before = params, optimizer.init(params)
    after = jax.jit(stepper(case, optimizer))(*before, grads)
    chex.assert_trees_all_equal_structs(after, before)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, before)
    chex.assert_tree_all_finite(after[0])


@row("T4", Transformation)
def test_t4_extreme_gradients_and_a_warm_up_stay_finite(case):
    optimizer = case.make(optax.linear_schedule(0.0, 0.01, 3))
    step = jax.jit(stepper(case, optimizer))
    for scales in ((0, 0, 0, 1, 1), (1e-30,) * 5, (1e15,) * 5):
        carry = draw(0), optimizer.init(draw(0))
        for seed, scale in enumerate(scales, 1):
            carry = step(*carry, optax.tree.scale(float(scale), draw(seed)))
            chex.assert_tree_all_finite(carry)


@row("T5", Transformation)
def test_t5_parameters_and_fresh_state_can_be_donated(case):
    optimizer, params = case.make(), draw(0)
    state = optimizer.init(params)
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state))]
    assert len(set(buffers)) == len(buffers)
    step = jax.jit(stepper(case, optimizer), donate_argnums=(0, 1))
    chex.assert_tree_all_finite(step(params, state, draw(1)))


def through_equinox(folder, tree, like):
    eqx.tree_serialise_leaves(folder / "run.eqx", tree)
    return eqx.tree_deserialise_leaves(folder / "run.eqx", like)


def through_orbax(folder, tree, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "run", like)


@row("T6", Transformation)
def test_t6_a_restored_run_continues_bit_for_bit(case, tmp_path):
    optimizer = case.make(optax.linear_schedule(0.1, 0.01, 10))
    step = jax.jit(stepper(case, optimizer))

    def run(carry, seeds):
        return functools.reduce(lambda carry, s: step(*carry, draw(s)), seeds, carry)

    fresh = draw(0), optimizer.init(draw(0))
    halfway = run(fresh, (1, 2))
    for store in (through_equinox, through_orbax):
        restored = store(tmp_path, halfway, fresh)
        chex.assert_trees_all_equal(run(restored, (3, 4)), run(halfway, (3, 4)))


@row("T7", Transformation)
def test_t7_numbers_out_of_range_are_refused(case):
    for name, value in (("learning_rate", -0.1), *case.refused):
        with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b.*got"):
            case.make(**{name: value})


# A tall and a wide matrix, each sharded along either side, and the vectors.
SHARDED = {
    "tall_by_rows": ((16, 8), PartitionSpec("devices")),
    "tall_by_columns": ((16, 8), PartitionSpec(None, "devices")),
    "wide_by_rows": ((8, 16), PartitionSpec("devices")),
    "vector": ((8,), PartitionSpec("devices")),
    "replicated": ((3,), PartitionSpec()),
}


def assert_same_shardings(found, expected):
    def compare(path, x, y):
        same = x.sharding.is_equivalent_to(y.sharding, x.ndim)
        same |= x.is_fully_replicated and y.is_fully_replicated
        assert same, (jax.tree_util.keystr(path), x.sharding, y.sharding)

    jax.tree.map_with_path(compare, found, expected)


@pytest.mark.devices
@row("T8", Transformation)
def test_t8_sharded_parameters(case):
    shapes = {name: shape for name, (shape, _) in SHARDED.items()}

    # A traced rate has the mesh in its type, as `inject_hyperparams` gives it.
    @jax.jit
    def run(params, state, rate):
        floats = {k: v for k, v in case.settings.items() if type(v) is float}
        floats = {
            k: v + 0 * rate for k, v in floats.items() if k not in case.static_args
        }
        optimizer = case.make(rate, **floats)

        def body(carry, _):
            extra = case.extra_args(params, params)
            return optimizer.update(params, carry[1], params, **extra), None

        return jax.lax.scan(body, (params, state), length=2)[0]

    whole = draw(0, shapes)
    expected = run(whole, case.make().init(whole), jnp.float32(0.01))
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("devices",), axis_types=(kind,))
        places = {k: NamedSharding(mesh, spec) for k, (_, spec) in SHARDED.items()}
        params = jax.device_put(whole, places)
        with jax.set_mesh(mesh):
            state = case.make().init(params)
            found = run(params, state, jnp.float32(0.01))
        assert_close(found[0], expected[0], 100 * case.tolerance)
        assert_same_shardings(found, (params, state))
        if "T8 state" not in case.exempt:
            for leaf in jax.tree.leaves(state):
                assert leaf.size <= 9 or leaf.addressable_data(0).size == leaf.size / 4
