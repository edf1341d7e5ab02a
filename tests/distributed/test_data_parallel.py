import re

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

from jaxopt_suite import distributed, optimizers
from tests.distributed import replay
from tests.optimizers import oracles
from tests.processes import run_in_two_processes
from tests.support import assert_close, count_compilations


@pytest.fixture(scope="module")
def result():
    return replay.train(replay.trainer(), replay.all_gradients())


def collectives(step, *arguments):
    """Returns the kind and the result's type of each collective in a compiled step."""
    text = step.lower(*arguments).compile().as_text()
    kinds = r"all-[\w-]+|reduce-scatter|collective-[\w-]+|ragged-all-to-all|send|recv"
    found = re.findall(rf"= (.*?) ({kinds})\(", text)
    return sorted((kind, re.sub(r"\{.*?\}", "", types)) for types, kind in found)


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
    assert collectives(trainer.step, *arguments) == [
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
        optax.apply_if_finite(optimizers.demo(0.1, axis_name="workers"), 3),
    ],
    ids=["no axis", "another axis", "some leaves", "a local decision to skip"],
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
