import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jaxopt_suite import optimizers
from jaxopt_suite.optimizers._demo_payload import random_orthogonal
from tests.optimizers import oracles
from tests.optimizers.oracles import descend, gradients, noise
from tests.support import assert_close, stack, two_devices


def on_workers(optimizer, grads):
    return jax.vmap(lambda own: descend(optimizer, own), axis_name="w")(grads)


def test_the_values_of_the_authors_code():
    grads = np.stack([gradients((4, 4), 3, worker) for worker in range(2)])
    optimizer = optimizers.demo(0.1, top_k=2, chunk_size=4, axis_name="w")
    params, (state, *_) = on_workers(optimizer, grads)
    signs = [[-1, 1, -1, 1], [3, -3, -1, 1], [1, -3, 1, -1], [-1, 3, -1, -1]]
    assert_close(params, 0.1 * np.array([signs, signs]))
    assert_close(state.mu[0, 0], np.array([0.17307, 0.44631, 0.54652, 0.91047]), 2e-5)
    assert_close(np.linalg.norm(state.mu[0]), 2.63948)


@pytest.mark.parametrize(
    "settings", [{"alpha": 0.2}, {"aggregate": "workers"}, {"basis": "identity"}]
)
def test_three_workers_follow_the_rule(settings):
    grads = noise((5, 8, 15), 3)
    directions, momenta = oracles.demo(grads, (4, 5), 6, **settings)
    core = optimizers.scale_by_demo(6, 6, axis_name="w", **settings)
    total, state = on_workers(core, grads)
    assert_close((total[0], state.mu), (directions.sum(0), momenta))
    assert (total == total[0]).all()


def test_a_leaf_sent_whole_gives_the_mean_gradient():
    grads = noise((3, 4, 4), 2)
    total, state = on_workers(optimizers.scale_by_demo(16, axis_name="w"), grads)
    assert_close(total[0], grads.mean(0).sum(0))
    assert not state.mu.any()


def test_the_post_processings():
    grads = noise((6, 8), 2), noise((8,), 2)
    matrix = oracles.demo(grads[0][None], (6, 8), 5)[0]
    vector = oracles.demo(grads[1][None, :, None], (1, 8), 5)[0][:, 0]
    muon = np.stack([(8 / 6) ** 0.5 * oracles.newton_schulz(x) for x in matrix])
    for post, steps in (
        ("identity", (matrix, vector)),
        ("muon", (muon, np.sign(vector))),
    ):
        found = descend(optimizers.demo(0.5, top_k=5, post=post), grads)[0]
        assert_close(found, tuple(-0.5 * x.sum(0) for x in steps), 1e-3)


def test_the_random_basis_is_orthogonal_shared_and_new_at_each_step():
    core = optimizers.scale_by_demo(
        3, beta=0.0, basis="random", key=jax.random.key(1), axis_name="w"
    )
    grads = np.repeat(noise((6, 5), 1), 2, 0)
    update = jax.jit(jax.vmap(core.update, axis_name="w"))
    first, state = update(grads, jax.vmap(core.init)(grads))
    second, _ = update(grads, state)
    assert_close(first + state.mu, grads)
    assert abs(np.vdot(first[0], state.mu[0])) < 1e-4
    assert not np.allclose(first, second, atol=0.1)
    assert (state.key.dtype, state.count.dtype) == (np.uint32, np.int32)


@pytest.mark.parametrize(
    ("shape", "pad", "size"),
    [
        ((128, 192), False, 6 * 48),
        ((65, 64), False, 5 * 48),  # a side of 13
        ((67,), False, 4 * 67),  # a side of 1, so whole
        ((67,), True, 2 * 48),
        ((67, 67), True, 4 * 48),
        ((8, 2, 4, 64), False, 48),
        ((), False, 4),
        ((0, 3), True, 0),
    ],
)
def test_the_payload_has_the_stated_size(shape, pad, size):
    leaf = jax.ShapeDtypeStruct(shape, "bfloat16")
    payload = jax.eval_shape(
        lambda x: optimizers.demo_compress(x, top_k=8, pad=pad), leaf
    )
    assert sum(x.size * x.dtype.itemsize for x in payload) == size
    assert optimizers.demo_payload_bytes(leaf, top_k=8, pad=pad) == size


def test_a_transport_of_ones_own():
    settings = {"top_k": 3, "chunk_size": 4, "pad": True}
    matrices, scalars = noise((7, 5), 2), noise((), 2)
    trees = [{"a": scalars[i], "b": matrices[i].reshape(7, 1, 5)} for i in range(2)]
    compress = jax.jit(lambda tree: optimizers.demo_compress(tree, **settings))
    decompress = jax.jit(lambda x: optimizers.demo_decompress(x, trees[0], **settings))
    payloads = stack(*map(compress, trees))
    padded = np.pad(matrices, ((0, 0), (0, 1), (0, 1)))[:, None]
    expected = oracles.demo(padded, (4, 3), 3)[0][0, :7, None, :5]
    assert_close(decompress(payloads), {"a": scalars.mean(), "b": expected})

    payloads.indices[0, 0] = 12  # outside the first tile
    spoiled = np.isnan(decompress(payloads)["b"][:, 0])
    assert spoiled[:4, :3].all()
    assert spoiled.sum() == 12
    with pytest.raises(ValueError, match=r"payload\.values must have shape"):
        optimizers.demo_decompress(payloads, trees[0], **settings | {"top_k": 2})


def test_shard_map_with_its_checks_on_refuses_a_summed_gradient():
    core = optimizers.scale_by_demo(1, axis_name="devices")

    def direction(local):
        def worker(params, batch):
            if local:
                params = jax.lax.pcast(params, "devices", to="varying")
            grads = jax.grad(lambda x: (x * batch).sum())(params)
            return core.update(grads, core.init(grads))[0]

        shared, own = PartitionSpec(), PartitionSpec("devices")
        mapped = jax.shard_map(
            worker, mesh=two_devices(), in_specs=(shared, own), out_specs=shared
        )
        return jax.jit(mapped)(jnp.zeros(4), jnp.array([1.0, 10.0]))

    assert_close(direction(local=True), np.full(4, 5.5))
    with pytest.raises(ValueError, match="each worker's own gradient"):
        direction(local=False)


def test_random_matrices_are_orthogonal_with_uniform_moments():
    keys = jax.random.split(jax.random.key(0), 4000)
    draw = jax.vmap(lambda key: random_orthogonal(key, 4, jnp.float32))
    q = np.asarray(jax.jit(draw)(keys))
    assert_close(q @ q.mT, np.broadcast_to(np.eye(4), q.shape))
    np.testing.assert_allclose((q**2).mean(0), 1 / 4, atol=0.02)
    np.testing.assert_allclose((q**4).mean(0), 3 / (4 * 6), atol=0.02)
