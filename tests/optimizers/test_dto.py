import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

from jaxopt_suite import layers, optimizers
from jaxopt_suite.optimizers._dto._min_norm import hull_weights
from tests.support import assert_close

CENTERS = np.float32([[1, 0, 2], [-1, 1, 0], [0, -2, 1]])
START = np.float32([3, 3, -2])


def shortest(vectors, least=0.0):
    """Returns the least squared norm, by trying every set of weights above `least`."""
    count, best = len(vectors), np.inf
    corners = least * vectors.sum(0) + (1 - count * least) * vectors
    for size in range(1, count + 1):
        for first, *others in itertools.combinations(corners, size):
            edges = np.reshape(others, (-1, len(first))) - first
            shares = np.linalg.lstsq(edges.T, -first)[0]
            if (shares >= 0).all() and shares.sum() <= 1:
                best = min(best, ((first + shares @ edges) ** 2).sum())
    return best


@pytest.mark.parametrize("count", [2, 5])
def test_the_weights_against_every_face_of_the_simplex(count):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(120, count, 3)) + rng.normal(size=(120, 1, 3))
    vectors *= 10 ** rng.uniform(-2, 2, (120, count, 1))
    vectors[0, 1], vectors[1, 1], vectors[2, 1], vectors[3] = (
        vectors[0, 0],
        -vectors[1, 0],
        0,
        0,
    )
    least = np.repeat(np.float32([0, 0.1]), 60)
    solve = jax.vmap(hull_weights)
    found = np.asarray(jax.jit(solve)(vectors @ vectors.mT, least), float)
    np.testing.assert_allclose(found.sum(1), 1, 1e-6)
    assert (found >= least[:, None] - 1e-7).all()
    for weights, rows, floor in zip(found, vectors, least, strict=True):
        size = (weights @ np.linalg.norm(rows, axis=1)) ** 2
        assert ((weights @ rows) ** 2).sum() <= shortest(
            rows, floor
        ) + 1e-4 * size + 1e-20


def balance(core, loss_grads, values):
    grads = jax.tree.map(lambda x: x.sum(0), loss_grads)
    return core.update(grads, core.init(grads), values=values, loss_grads=loss_grads)


def test_a_conflict_equal_gradients_and_losses_at_the_floor():
    run = jax.jit(lambda *a: balance(optimizers.scale_by_dto(), *map(jnp.asarray, a)))
    conflict, ones = np.float32([[1, 0], [-1, 1]]), np.ones(2, np.float32)
    direction, state = run(conflict, ones)
    assert_close(
        (direction, state.weights), (np.array([0.2, 0.4]), np.array([0.6, 0.4]))
    )
    assert_close(state.norms, np.sqrt([1, 2]))
    assert_close(state.cosines[0, 1], -np.sqrt(0.5))
    assert run(conflict[[0, 0]], ones)[1].weights.tolist() == [0.5, 0.5]
    # The formula for a line would give a weight outside [0, 1] here.
    assert run(np.float32([[1, 0], [3, 1]]), ones)[1].weights.tolist() == [1, 0]
    # Their Gram matrix is constant in float32.
    assert_close(run(np.float32([[1, 1e-4], [1, -3e-4]]), ones)[1].weights[0], 0.75)
    for loss in (0, -1e-6):
        assert_close(run(conflict, np.float32([loss, 1]))[0], np.array([0, 1]))
    assert np.isnan(run(conflict, np.float32([-1, 1]))[0]).all()


def test_a_least_weight_and_leaves_that_one_loss_reaches():
    core = optimizers.scale_by_dto(
        min_weight=0.1, shared=lambda tree: {name: name == "body" for name in tree}
    )
    each = {"body": np.float32([[0, 0], [4, 8]]), "head": np.float32([6, 0])}
    direction, _ = jax.jit(lambda x: balance(core, x, (2.0, 4.0)))(each)
    assert_close(direction, {"body": np.array([0.1, 0.2]), "head": 3.0})


def quadratics(x, scales):
    return scales * (1 + ((x - CENTERS[: len(scales)]) ** 2).sum(1))


@pytest.mark.parametrize("count", [2, 3])
def test_descent_raises_no_loss_and_ends_on_the_pareto_set_at_any_scale(count):
    optimizer = optax.chain(optimizers.scale_by_dto(count), optax.sgd(0.2))

    def train(scales):
        def step(carry, _):
            x, state = carry
            values, grads, each = optimizers.multi_value_and_grad(quadratics)(x, scales)
            update, state = optimizer.update(
                grads, state, values=values, loss_grads=each
            )
            return (x + update, state), values / scales

        return jax.lax.scan(step, (START, optimizer.init(START)), length=400)

    scales = np.float32([[1, 1, 1], [1e-3, 1e3, 7]])[:, :count]
    (ends, _), losses = jax.device_get(jax.jit(jax.vmap(train))(scales))
    assert_close(losses[1], losses[0])
    assert (np.diff(losses, axis=1) < 1e-5).all()
    assert shortest(CENTERS[:count] - ends[0]) < 1e-8  # it is the centres' hull


@pytest.mark.parametrize(("normalize", "least"), [(False, 0.0), (True, 0.1)])
def test_the_amortized_form_follows_its_rule(normalize, least):
    scales = np.float32([1e-2, 1, 30])
    optimizer = optimizers.dto_amortized(
        optax.sgd(0.3), 3, normalize=normalize, min_weight=least
    )

    @jax.jit
    def step(x, state, scales):
        def losses(x):
            return quadratics(x, scales)

        grads = jax.grad(lambda x: optimizers.dto_weighted_loss(losses(x), state))(x)
        update, state = optimizer.update(
            grads, state, x, values=losses(x), value_fn=losses
        )
        return x + update, state

    found, state = START, optimizer.init(START)
    x, (logits, m, v), w = START.astype(float), np.zeros((3, 3)), np.full(3, 1 / 3)
    for t in range(1, 21):
        found, state = step(found, state, scales)
        before = quadratics(x, scales)
        c = 1 / (w / before).sum() if normalize else 1
        x = x - 0.3 * c * (w * scales / before) @ (2 * (x - CENTERS))
        d, p = np.log(before / quadratics(x, scales)), scipy.special.softmax(logits)
        g = p * (d - p @ d) + 0.01 * logits
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        logits = logits - 0.025 * m / (1 - 0.9**t) / (
            np.sqrt(v / (1 - 0.999**t)) + 1e-8
        )
        w = least + (1 - 3 * least) * scipy.special.softmax(logits)
    assert_close((found, state.weights), (x, w), 1e-3)
    assert_close(step(found, state, np.nan * scales)[1].weights, state.weights, 0)


def test_both_distillation_losses_and_no_gradient_for_the_teacher():
    student, teacher = 3 * CENTERS, np.float32([[2, -1, 0], [0, 0, 5], [1, 1, -4]])
    projector = layers.FeatureProjector(3, 3, key=jax.random.key(0))

    def losses(teacher):
        logit = optimizers.distillation_loss(student, teacher)
        return logit.sum(), projector.loss(student, teacher).sum()

    values, _, each = jax.jit(optimizers.multi_value_and_grad(losses))(teacher)
    p, q = (scipy.special.softmax(x / 4, 1) for x in (teacher, student))
    target = (teacher - teacher.mean(1)[:, None]) / teacher.std(1)[:, None]
    squares = (student @ np.asarray(projector.weight).T - target) ** 2
    assert_close(
        tuple(values), (16 * scipy.special.rel_entr(p, q).sum(), squares.sum() / 3)
    )
    assert not np.any(each)


@pytest.mark.parametrize(
    ("message", "method", "extra"),
    [
        ("needs values", "exact", {"loss_grads": np.ones((2, 3))}),
        ("needs loss_grads", "exact", {"values": (1, 2)}),
        (
            "loss_grads must have shape",
            "exact",
            {"values": (1, 2), "loss_grads": START},
        ),
        ("values must have shape", "exact", {"values": 1.0, "loss_grads": START}),
        ("needs value_fn", "amortized", {"values": (1, 2)}),
        ("value_fn's result", "amortized", {"values": (1, 2), "value_fn": jnp.sum}),
    ],
)
def test_wrong_extra_arguments_are_refused(message, method, extra):
    optimizer = optimizers.dto_kd(0.1, method=method)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(
            lambda x: optimizer.update(x, optimizer.init(x), x, **extra), START
        )


def test_a_whole_equinox_model_is_differentiated_in_its_float_arrays():
    model = eqx.nn.Lambda(jnp.tanh), eqx.nn.Lambda(START)
    differentiate = optimizers.multi_value_and_grad(lambda m: m[0](m[1].fn - START))
    _, grads, loss_grads = eqx.filter_jit(differentiate)(model)
    assert grads[0].fn is None
    assert_close(loss_grads[1].fn, np.eye(3))
