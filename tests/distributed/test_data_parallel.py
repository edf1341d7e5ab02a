import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxopt_suite import distributed, optimizers
from tests.distributed import replay
from tests.optimizers import oracles
from tests.optimizers.traffic import collectives
from tests.processes import run_in_two_processes
from tests.support import assert_close, count_compilations


@pytest.fixture(scope="module")
def result():
    return replay.train(replay.trainer(), replay.all_gradients())


def test_the_step_follows_the_rule(result):
    grads = replay.all_gradients()
    directions, momenta = oracles.demo(grads, (64, 64), 8)
    params, (state, *_), loss = result
    assert_close(state.mu, momenta, 1e-4)
    clear = abs(directions).min(0) > 1e-5  # elsewhere rounding decides a sign
    assert clear.mean() > 0.99
    steps = -0.1 * np.sign(directions)
    assert_close(np.asarray(params)[clear], steps.sum(0)[clear])
    assert_close(loss, (steps[:-1].sum(0) * grads[:, -1]).sum() / 2, 0.01)
    np.testing.assert_array_equal(*(x.data for x in params.addressable_shards))


@pytest.mark.parametrize("method", ["vmap", "pmap"])
def test_every_method_gives_the_same_parameters(result, method):
    found = replay.train(replay.trainer(method=method), replay.all_gradients())
    np.testing.assert_array_equal(found[0], result[0])
    assert_close(found[1:], result[1:], 1e-4)


def test_two_processes_give_the_same_parameters(result, tmp_path):
    code = f"from tests.distributed import replay; replay.as_process({str(tmp_path)!r})"
    for rank, output in enumerate(run_in_two_processes(code)):
        np.testing.assert_array_equal(np.load(tmp_path / f"{rank}.npy"), result[0])
        assert "params must be equal in all processes" in output


def network(optimizer, **settings):
    model = eqx.nn.MLP(16, "scalar", 32, 2, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def loss_fn(params, batch):
        return (
            (jax.vmap(eqx.combine(params, static))(batch) - batch[:, 0]) ** 2
        ).mean()

    trainer = distributed.demo_data_parallel(loss_fn, optimizer, **settings)
    return trainer, *trainer.init(params), oracles.noise((16,), 8)


@pytest.mark.parametrize("method", ["shard_map", "pmap"])
def test_only_the_payload_and_the_loss_travel(method):
    optimizer = optimizers.demo(0.01, top_k=2, axis_name="workers")
    trainer, *arguments = network(optimizer, method=method)
    # Five leaves of one tile each, and a bias of one entry that is sent whole.
    assert sorted(x[:2] for x in collectives(trainer.step, *arguments)) == [
        ("all-gather", "f32[2,11]"),
        ("all-gather", "u16[2,10]"),
        ("all-reduce", "f32[]"),
    ]


def test_the_reading_would_show_a_dense_collective():
    dense = optax.stateless(lambda grads, _: jax.lax.pmean(grads, "workers"))
    trainer, *arguments = network(dense)
    assert "f32[32,32]" in str(collectives(trainer.step, *arguments))


def test_a_chain_trains_compiles_once_and_resumes_from_a_file(tmp_path):
    chain = optax.chain(
        optax.clip_by_global_norm(1.0),
        optimizers.scale_by_demo(8, beta=0.9, alpha=0.2, axis_name="workers"),
        optax.scale_by_sign(),
        optimizers.add_cautious_decayed_weights(0.1),
        optax.scale_by_learning_rate(optax.cosine_decay_schedule(0.01, 40)),
    )
    trainer, *fresh, batch = network(
        optax.MultiSteps(chain, 2).gradient_transformation()
    )
    *carry, first = trainer.step(*fresh, batch)
    with count_compilations() as compilations:
        for _ in range(60):
            *carry, loss = jax.block_until_ready(trainer.step(*carry, batch))
    assert not compilations
    assert loss < first / 4
    eqx.tree_serialise_leaves(tmp_path / "run.eqx", carry)
    restored = eqx.tree_deserialise_leaves(tmp_path / "run.eqx", fresh)
    assert_close(trainer.step(*restored, batch), trainer.step(*carry, batch), 0)


@pytest.mark.parametrize(
    "optimizer",
    [
        optimizers.demo(0.1),
        optimizers.demo(0.1, axis_name="other"),
        optax.masked(
            optimizers.demo(0.1, axis_name="workers"),
            lambda params: jax.tree.map(lambda x: x.ndim == 2, params),
        ),
        optax.apply_if_finite(optax.lion(0.1), 3),
        optax.MultiSteps(
            optimizers.demo(0.1, axis_name="workers"),
            2,
            should_skip_update_fn=lambda *x: optax.skip_large_updates(*x, 1.0),
        ),
    ],
    ids=[
        "no axis",
        "another axis",
        "some leaves",
        "no DeMo",
        "a local decision to skip",
    ],
)
def test_an_optimizer_that_lets_workers_drift_is_refused(optimizer):
    with pytest.raises(ValueError, match="optimizer must combine"):
        network(optimizer)


def test_wrong_arguments_are_refused_by_name():
    optimizer = optimizers.demo(0.1, axis_name="workers")
    for name, settings in (
        ("num_workers", {"num_workers": 3}),
        ("num_workers", {"method": "vmap"}),
        ("devices", {"devices": []}),
        ("devices", {"devices": jax.devices(), "num_workers": 1}),
    ):
        with pytest.raises((ValueError, TypeError), match=f"{name} must.*got"):
            distributed.demo_data_parallel(sum, optimizer, **settings)
    trainer = replay.trainer()
    params, state = trainer.init(np.zeros(3, np.float32))
    with pytest.raises(ValueError, match=r"batch must.*2 workers.*\(3, 3\)"):
        trainer.step(params, state, np.ones((3, 3)))
    with pytest.raises(ValueError, match=r"state\[0\]\.count must"):
        trainer.step(params, optimizer.init(params), np.ones((2, 3)))


def test_a_whole_equinox_model_is_told_to_be_partitioned():
    model = eqx.nn.Lambda(jax.nn.relu), eqx.nn.Lambda(np.ones(2))
    with pytest.raises(TypeError, match=r"eqx\.partition"):
        replay.trainer().init(model)


def linear(params, batch):
    return (params * batch).sum()


DEMO = optimizers.demo(0.1, top_k=2, axis_name="workers")


@pytest.mark.parametrize(
    "optimizer", [DEMO, optax.apply_if_finite(optax.MultiSteps(DEMO, 1), 3)]
)
def test_a_nan_on_one_worker_skips_the_step_for_all(optimizer):
    def loss_fn(params, batch):  # at a batch of 0 it is finite, and its gradient is not
        return jnp.sqrt(jnp.abs((1 + params) * batch)).sum()

    trainer = distributed.demo_data_parallel(loss_fn, optimizer)
    batch = oracles.noise((8,), 2)
    *before, _ = trainer.step(*trainer.init(jnp.zeros(8)), batch)
    *after, loss = trainer.step(*before, batch * np.float32([[1], [0]]))
    assert np.isnan(loss)
    if optimizer is not DEMO:
        assert after[1].total_notfinite.tolist() == [1, 1]
        assert_close(after[1].inner_state, before[1].inner_state, 0)
    assert_close(after[0], before[0], 0)
    going_on = trainer.step(*after, batch)
    assert_close(going_on[::2], trainer.step(*before, batch)[::2], 0)
    assert not np.array_equal(going_on[0], after[0])


@pytest.mark.parametrize("method", ["shard_map", "vmap", "pmap"])
def test_aux_and_the_state_of_a_model(method):
    def loss_fn(params, own, batch):
        new = {
            "mean": own["mean"] / 2 + batch.mean(0),
            "calls": own["calls"] + 1,
            "key": jax.random.fold_in(own["key"], 1),
            "mask": own["mask"],
        }
        return linear(params, batch), (new, {"rows": batch[:, 0]})

    settings = {"has_aux": True, "has_state": True, "method": method, "num_workers": 2}
    trainer = distributed.demo_data_parallel(loss_fn, DEMO, **settings)
    key, mask = jax.random.key(0), np.float32([0.1, -np.inf])
    own = {"mean": jnp.ones(8), "calls": jnp.int32(0), "key": key, "mask": mask}
    batch = oracles.noise((8,), 4)
    params, state, (loss, aux) = trainer.step(*trainer.init(jnp.ones(8), own), batch)
    assert_close((loss, aux["rows"]), (batch.sum() / 2, batch[:, 0].reshape(2, 2)))
    assert_close(state[1]["mean"], 0.5 + batch.mean(0))
    assert (state[1]["calls"], state[1]["key"]) == (1, jax.random.fold_in(key, 1))
    np.testing.assert_array_equal(state[1]["mask"], mask)
    if method == "vmap":
        assert trainer.init(params, resume=state)[1][1]["calls"] == 1
        assert trainer.init(params, own, resume=state)[1][1]["calls"] == 1
        with pytest.raises(ValueError, match="resume must be the pair"):
            trainer.init(params, own, resume=state[0])
        chain = optax.chain(DEMO, optax.identity())  # whose own state is a pair
        other = distributed.demo_data_parallel(loss_fn, chain, **settings)
        with pytest.raises(ValueError, match="optimizer's state alone"):
            other.init(params, own, resume=(state[0], optax.EmptyState()))
        with pytest.raises(ValueError, match="model_state must be given"):
            trainer.init(params)


def test_a_run_resumes_on_another_number_of_workers():
    def simulated(count):
        settings = {"num_workers": count, "method": "vmap"}
        return distributed.demo_data_parallel(linear, DEMO, **settings)

    four, two = simulated(4), distributed.demo_data_parallel(linear, DEMO)
    params, state, _ = four.step(*four.init(jnp.zeros(8)), oracles.noise((8,), 4))
    mu = np.asarray(state[0].mu)
    assert_close(four.init(params, resume=state)[1], state, 0)
    three = simulated(3).init(params, resume=state)[1][0]
    assert_close(
        three.mu, np.array([[3, 1, 0, 0], [0, 2, 2, 0], [0, 0, 1, 3]]) @ mu / 4
    )
    params, state = two.init(params, resume=state)
    assert_close(state[0].mu, mu.reshape(2, 2, 8).mean(1))
    assert two.step(params, state, oracles.noise((8,), 4))[1][0].count.tolist() == [
        2,
        2,
    ]
    with pytest.raises(ValueError, match=r"resume\[0\]\.mu must have shape"):
        two.init(jnp.zeros(9), resume=state)


@pytest.mark.devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_fsdp_within_a_worker_and_demo_between_them(kind):
    mesh = jax.make_mesh((2, 2), ("workers", "fsdp"), axis_types=(kind, kind))
    specs = {"up": PartitionSpec(None, "fsdp"), "down": PartitionSpec("fsdp")}
    whole = {"up": oracles.noise((128,), 64), "down": oracles.noise((64,), 128, 1)}
    batch = oracles.noise((64,), 8, 2)

    def loss_fn(params, batch):
        if jax.typeof(batch).sharding.mesh.explicit_axes:
            params = jax.sharding.reshard(params, PartitionSpec())
        return ((jnp.tanh(batch @ params["up"] / 8) @ params["down"]) ** 2).mean()

    def train(params, **settings):
        optimizer = optimizers.demo(0.01, top_k=4, post="identity", axis_name="workers")
        optimizer = optax.apply_if_finite(optimizer, 3)
        trainer = distributed.demo_data_parallel(loss_fn, optimizer, **settings)
        carry, rows = trainer.init(params), trainer.shard(batch)
        for _ in range(3):
            *carry, loss = jax.block_until_ready(trainer.step(*carry, rows))
        return carry, loss, collectives(trainer.step, *carry, rows)

    sharded = jax.device_put(
        whole, {k: NamedSharding(mesh, x) for k, x in specs.items()}
    )
    (params, state), loss, sent = train(sharded, mesh=mesh)
    expected = train(whole, num_workers=2, method="vmap")
    assert_close(([params, state], loss), expected[:2], 1e-4)
    for name, leaf in params.items():
        assert leaf.sharding.is_equivalent_to(sharded[name].sharding, 2)
        mu = state.inner_state[0].mu[name]
        assert mu.addressable_data(0).size == leaf.size / 2

    # Devices 0 and 1 are a worker. Each gets half of both payloads, and the loss.
    between = sum(x.nbytes for x in sent if x.crosses({0, 1}))
    assert between == optimizers.demo_payload_bytes(whole, top_k=4) + 4
