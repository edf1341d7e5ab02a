import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxopt_suite import optimizers
from tests.support import assert_close

SCHEDULE = optax.cosine_decay_schedule(0.1, 30)


def minimise(optimizer, f, x, steps):
    def step(carry, _):
        x, state = carry
        updates, state = optimizer.update(jax.grad(f)(x), state, x)
        return (optax.apply_updates(x, updates), state), None

    return jax.lax.scan(step, (x, optimizer.init(x)), length=steps)[0][0]


def draw(seed):
    rng = np.random.default_rng(seed)
    return {"w": jnp.array(rng.normal(size=(4, 3))), "b": jnp.array(rng.normal(size=3))}


def fit(optimizer):
    def f(x):
        return optax.tree.norm(optax.tree.sub(x, draw(1)), squared=True)

    return minimise(optimizer, f, draw(0), 20)


@pytest.mark.usefixtures("x64")
def test_the_minimiser_does_not_move():
    def f(x):
        return ((x - jnp.array([3, -2])) ** 2).sum() / 2

    found = minimise(
        optimizers.sgd_cwd(0.01, weight_decay=0.5), f, jnp.zeros(2), 10_000
    )
    np.testing.assert_allclose(found, [3, -2], atol=1e-9)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("rate", "steps", "expected"),
    [(0.01, 10_000, (0.990, 0.010)), (0.001, 100_000, (0.9989, 0.0011))],
)
def test_it_slides_along_the_minimisers_to_the_pareto_segment(rate, steps, expected):
    def f(x):
        return (x.sum() - 1) ** 2 / 2

    found = minimise(
        optimizers.sgd_cwd(rate, weight_decay=0.5), f, jnp.array([4.0, -2.0]), steps
    )
    np.testing.assert_allclose(found, expected, atol=rate / 10)
    assert f(found) < 1e-18


PAIRS = {
    "adamw": (optimizers.adamw_cwd, optax.adamw, {"nesterov": True, "b1": 0.8}),
    "lion": (optimizers.lion_cwd, optax.lion, {"b2": 0.9}),
    "muon": (optimizers.muon_cwd, optax.contrib.muon, {"consistent_rms": 0.2}),
    "sgd": (
        optimizers.sgd_cwd,
        lambda *a, weight_decay, **k: optax.sgd(*a, **k),
        {"momentum": 0.5},
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_against_the_base_optimizer(name):
    ours, theirs, settings = PAIRS[name]
    base = theirs(SCHEDULE, weight_decay=0.0, **settings)
    assert_close(fit(ours(SCHEDULE, weight_decay=0.0, **settings)), fit(base))
    # Before the learning rate or after the finished optimizer, the path is the same.
    both = {"adam_weight_decay": 0.3} if name == "muon" else {}
    inside = fit(ours(SCHEDULE, weight_decay=0.3, **settings, **both))
    assert_close(
        fit(optimizers.with_cautious_weight_decay(base, SCHEDULE, 0.3)), inside
    )
    assert not np.allclose(inside["w"], fit(base)["w"], atol=1e-3)


def first_update(optimizer, grads, params):
    return optimizer.update(grads, optimizer.init(params), params)[0]


def test_adamw_with_all_gates_open_or_shut():
    params, ours = draw(0), optimizers.adamw_cwd(0.1, weight_decay=0.3)
    opened = first_update(ours, params, params)
    assert_close(
        opened, first_update(optax.adamw(0.1, weight_decay=0.3), params, params)
    )
    assert optimizers.cautious_decay_share(opened, params) == 1
    away = optax.tree.scale(-1, params)
    shut = first_update(ours, away, params)
    assert_close(shut, first_update(optax.adam(0.1), away, params))
    assert optimizers.cautious_decay_share(shut, params) == 0
    assert jax.tree.structure(ours.init(params)) == jax.tree.structure(
        optax.adamw(0.1).init(params)
    )


def test_muon_keeps_the_settings_of_its_two_kinds_of_leaf_apart():
    params = draw(0) | {"head": jnp.eye(3)}
    dimensions = {"w": optax.contrib.MuonDimensionNumbers(), "b": None, "head": None}
    settings = {
        "weight_decay": 0.3,
        "adam_weight_decay": 0.7,
        "adam_learning_rate": 0.01,
        "muon_weight_dimension_numbers": dimensions,
    }
    plain = first_update(
        optax.contrib.muon(
            0.1, **settings | {"weight_decay": 0, "adam_weight_decay": 0}
        ),
        draw(1) | {"head": jnp.eye(3)},
        params,
    )
    decayed = first_update(
        optax.contrib.muon(0.1, **settings), draw(1) | {"head": jnp.eye(3)}, params
    )
    expected = jax.tree.map(
        lambda p, d, x: jnp.where(p * x <= 0, d, p), plain, decayed, params
    )
    found = first_update(
        optimizers.muon_cwd(0.1, **settings), draw(1) | {"head": jnp.eye(3)}, params
    )
    assert_close(found, expected)


def test_the_gate_at_zero_and_where_the_product_underflows():
    params, direction = jnp.array([1e-30, 1e-30, -2.0]), jnp.array([-1e-30, 1e-30, 0.0])
    found = first_update(
        optimizers.add_cautious_decayed_weights(1.0), direction, params
    )
    np.testing.assert_array_equal(found, np.float32([-1e-30, 2e-30, -2]))


def test_a_schedule_of_the_decay():
    decay = optimizers.add_cautious_decayed_weights(lambda count: count + 1.0)
    x = jnp.ones(1, jnp.bfloat16)
    first, state = decay.update(x, decay.init(x), x)
    second, _ = decay.update(x, state, x)
    assert (first, second, second.dtype) == (2, 3, jnp.bfloat16)


@pytest.mark.parametrize("as_function", [False, True])
def test_masks_on_an_equinox_model(as_function):
    params = eqx.filter(eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0)), eqx.is_array)

    def matrices(params):
        return jax.tree.map(lambda x: x.ndim == 2, params)

    mask = matrices if as_function else matrices(params)
    for optimizer in (
        optimizers.adamw_cwd(1.0, weight_decay=0.5, mask=mask),
        optimizers.muon_cwd(1.0, weight_decay=0.5, weight_decay_mask=mask),
        optimizers.with_cautious_weight_decay(optax.adam(1.0), 1.0, 0.5, mask),
    ):
        layer = first_update(optimizer, optax.tree.zeros_like(params), params).layers[0]
        assert_close(layer.weight, -0.5 * params.layers[0].weight)
        assert not layer.bias.any()


def test_an_unfiltered_model_may_stand_for_its_parameters():
    model = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    params, optimizer = eqx.filter(model, eqx.is_array), optimizers.adamw_cwd(0.1)
    updates, _ = optimizer.update(params, optimizer.init(params), model)
    assert_close(updates, first_update(optimizer, params, params))
    assert optimizers.cautious_decay_share(updates, model) == 1


def test_extra_arguments_reach_the_inner_optimizer():
    optimizer = optimizers.with_cautious_weight_decay(optax.polyak_sgd(), 0.1, 0.0)
    x = jnp.array([2.0])
    assert optimizer.update(x, optimizer.init(x), x, value=2.0)[0] == -1


def test_refusals():
    decay, x = optimizers.add_cautious_decayed_weights(0.1), {"z": jnp.ones(2, complex)}
    with pytest.raises(ValueError, match="needs params"):
        decay.update(x, decay.init(x))
    with pytest.raises(TypeError, match=r"complex leaf at params\['z'\]"):
        decay.update(x, decay.init(x), x)
    with pytest.raises(TypeError, match="inner must be an optax optimizer"):
        optimizers.with_cautious_weight_decay(optax.adam, 0.1, 0.1)
    for mask in ({"b": "no_decay"}, np.ones(2, bool)):
        with pytest.raises(TypeError, match="mask must hold one boolean"):
            optimizers.adamw_cwd(0.1, mask=mask)
    with pytest.raises(ValueError, match="need a momentum"):
        optimizers.sgd_cwd(0.1, nesterov=True)


def test_accumulated_steps_decay_once_each():
    params, grads = np.float32([2, -2]), np.float32([1, 1])
    inner = optax.MultiSteps(optax.sgd(0.5), 2)
    optimizer = optimizers.with_cautious_weight_decay(inner, lambda _: 0.5, 0.5)
    first, state = optimizer.update(grads, optimizer.init(params), params)
    second, state = optimizer.update(grads, state, params)
    assert (first.tolist(), second.tolist()) == ([0, 0], [-1, -0.5])
    assert state[1].count == 1
