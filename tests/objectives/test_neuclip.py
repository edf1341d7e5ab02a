import functools
import itertools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from jaxopt_suite import objectives
from tests.support import assert_close, two_devices

KEY = jax.random.key(0)
A, B, C, D = np.random.default_rng(0).normal(size=(4, 6, 4)).astype("f4")
METHODS = {
    "neuclip": {"num_prototypes": 8, "restart_every": 3, "rho": 0.5},
    "moving_average": {"num_pairs": 6, "rho": 0.5},
    "in_batch": {},
}


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def normalizers(a, b, tau):
    cosines = unit(a) @ unit(b).T
    terms = jnp.exp(
        (jnp.stack([cosines, cosines.T]) - cosines.diagonal()[:, None]) / tau
    )
    return (terms * (1 - np.eye(len(a)))).sum(2) / (len(a) - 1)


def test_clip_is_a_cross_entropy():
    logits = np.array(unit(A) @ unit(B).T / 0.2)
    expected = optax.softmax_cross_entropy(
        np.stack([logits, logits.T]), np.eye(6)
    ).mean()
    assert_close(objectives.clip_loss(A, B, 0.2), expected)


def test_exact_normalizers_make_the_objective_the_global_loss():
    def global_loss(a, b, tau):
        return tau * jnp.log(normalizers(a, b, tau)).mean(1).sum()

    alphas = objectives.exact_log_normalizers(A, B, 0.2)
    expected = jax.jit(jax.value_and_grad(global_loss, (0, 1, 2)))(A, B, 0.2)
    found = jax.jit(jax.value_and_grad(objectives.neuclip_objective, (0, 1, 3)))(
        A, B, alphas, 0.2
    )
    assert_close(found, expected)
    off = alphas + 0.5 * C.T[:2]
    whole = objectives.neuclip_objective(A, B, off, 0.2)
    assert whole > expected[0]
    rows = np.array(list(itertools.combinations(range(6), 3)))
    batches = jax.jit(jax.vmap(objectives.neuclip_objective, (0, 0, 1, None)))
    assert_close(batches(A[rows], B[rows], off[:, rows], 0.2).mean(), whole)


def test_chunks_cover_a_data_set_of_any_size():
    a, b = np.random.default_rng(1).normal(size=(2, 300, 4))
    assert_close(
        objectives.exact_log_normalizers(a, b, 0.2),
        np.log(jax.jit(normalizers)(a, b, 0.2)),
    )


def test_moving_averages():
    rows = np.arange(6)
    _, averages = objectives.sogclr_loss(np.full((2, 6), -np.inf), rows, A, B, 0.2)
    _, averages = objectives.sogclr_loss(averages, rows[::-1], C, D, 0.2)
    expected = 0.2 * normalizers(A, B, 0.2) + 0.8 * normalizers(C, D, 0.2)[:, ::-1]
    assert_close(averages, np.log(expected))
    assert np.isnan(objectives.sogclr_loss(averages, rows + 1, C, D, 0.2)[0])


def test_a_step_is_adagrad_on_the_objective_from_recent_embeddings():
    def objective(network):
        alphas = jax.vmap(network, (0, 0, None), 1)(A, B, 0.5)
        return objectives.neuclip_objective(A, B, alphas, 0.5)

    slope_fn = jax.jit(jax.value_and_grad(objective))
    network, optimizer = (
        objectives.NormalizerNetwork(unit(C), unit(D)),
        optax.adagrad(0.03, 0, 1e-10),
    )
    moments = optimizer.init(network)
    for _ in range(10):
        updates, moments = optimizer.update(slope_fn(network)[1], moments)
        network = optax.apply_updates(network, updates)
    loss, state = objectives.neuclip_loss(
        objectives.neuclip_init(4, 8).remember(C, D), A, B, 0.5
    )
    assert_close(state.network.prototypes[:, :6], network.prototypes, 1e-3)
    assert not state.network.prototypes[:, 6:].any()
    assert_close(loss, slope_fn(network)[0], 1e-4)
    assert_close(state.recent[0], unit(np.vstack([A[2:], C[4:], A[:2]])))


def test_restarts_come_on_time():
    state, kept = objectives.neuclip_init(4, 6), []
    for step in range(7):
        before = state.recent
        _, state = objectives.neuclip_loss(
            state, A + step, B, 0.5, inner_steps=0, restart_every=3
        )
        kept.append(np.array_equal(state.network.prototypes, before))
    assert kept == [False, True, False, True, False, False, True]


def test_a_low_temperature_and_zero_embeddings_overflow_nothing():
    a = np.array([[1.0, 0, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 0]] * 2)
    state = objectives.neuclip_init(4, 8).remember(-a[:1], a[:1])
    losses = [
        functools.partial(objectives.neuclip_loss, state),
        functools.partial(
            objectives.sogclr_loss, np.full((2, 6), -200.0), np.arange(6)
        ),
        lambda *batch: (objectives.clip_loss(*batch), None),
    ]
    for loss_fn in losses:
        found = jax.jit(jax.value_and_grad(loss_fn, (0, 1, 2), has_aux=True))(
            a, -a, 0.01
        )
        chex.assert_tree_all_finite(found)


@pytest.mark.parametrize("method", METHODS)
def test_training_learns_and_is_the_same_on_two_devices(method, tmp_path):
    def trainer(**changes):
        return objectives.ContrastiveTrainer(
            optax.sgd(0.1),
            method=method,
            temperature=0.3,
            temperature_optimizer=optax.sgd(0.1),
            **METHODS[method] | changes,
        )

    encoder = eqx.nn.Linear(4, 3, key=KEY)
    one, rows, spec = trainer(), np.arange(6), P("devices")
    two = jax.shard_map(
        trainer(axis_name="devices").step,
        mesh=two_devices(),
        in_specs=(P(), spec, spec, spec),
        out_specs=P(),
    )
    two = jax.jit(two)
    state = shared = start = one.init((encoder, encoder), A, B)
    for _ in range(4):
        (state, loss), (shared, shared_loss) = (
            one.step(state, A, B, rows),
            two(shared, A, B, rows),
        )
    assert_close((shared, shared_loss), (state, loss), 2e-3)
    assert state.temperature != start.temperature

    kept, loss = one.step(state, np.where(A > 1, np.nan, A), B, rows)
    assert np.isnan(loss)
    eqx.tree_serialise_leaves(tmp_path / "state", kept)
    chex.assert_trees_all_equal(
        eqx.tree_deserialise_leaves(tmp_path / "state", start), state
    )
    for _ in range(300):
        state, _ = one.step(state, A, B, rows)
    a, b = (unit(jax.vmap(f)(x)) for f, x in zip(state.encoders, (A, B), strict=True))
    assert ((a @ b.T).argmax(1) == rows).sum() >= 5


def test_a_setting_of_another_method_is_refused():
    for name, settings in {
        "gamma": {"gamma": 0.5},
        "rho": {"rho": 1},
        "num_pairs": {"method": "moving_average"},
    }.items():
        with pytest.raises((ValueError, TypeError), match=name):
            objectives.ContrastiveTrainer(optax.sgd(0.1), **settings)
