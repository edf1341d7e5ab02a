import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxopt_suite import optimizers
from tests.support import assert_close, two_devices

TALL, WIDE = (9, 4), (4, 9)


def linear(shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=shape), rng.normal(size=shape[0]), rng.normal(size=shape[1])


def updater(optimizer, params, **functions):
    """Returns a compiled `update` of the gradient and the state, and a first state."""
    update = jax.jit(lambda g, state: optimizer.update(g, state, params, **functions))
    return update, optimizer.init(params)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("method", "shape"), [("auto", TALL), ("auto", WIDE), ("cg", WIDE), ("eigh", WIDE)]
)
def test_a_step_is_ridge_regression_and_scales_each_mode(method, shape):
    A, y, x = linear(shape)
    optimizer = optimizers.levenberg_marquardt(
        1.0, 0.3, method=method, cg_rtol=0.0, line_search=False
    )
    update, state = updater(optimizer, x, residual_fn=lambda x: A @ x - y)
    r, matrix = A @ x - y, A.T @ A + 0.3 * np.eye(len(x))
    step = np.asarray(update(A.T @ r, state)[0])
    assert_close(step, -np.linalg.solve(matrix, A.T @ r), 1e-11)
    values, vectors = np.linalg.eigh(A @ A.T)
    assert_close((r + A @ step) @ vectors, r @ vectors * 0.3 / (0.3 + values), 1e-11)
    # A gradient that an earlier link has changed is preconditioned as it is.
    other = A.T @ y if method == "eigh" else np.cos(x)
    assert_close(update(other, state)[0], -np.linalg.solve(matrix, other), 1e-11)


def test_the_dual_form_does_not_cancel_at_a_small_damping():
    A, y, x = (np.float32(x) for x in linear(WIDE))
    core = optimizers.scale_by_gauss_newton(1e-9, method="dual")
    update, state = updater(core, x, residual_fn=lambda x: A @ x - y)
    direction, _ = update(A.T @ (A @ x - y), state)
    assert_close(direction, np.linalg.lstsq(A, A @ x - y)[0], 1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("shape", "settings"),
    [(TALL, {"cutoff": 0.3, "relative": True}), (WIDE, {}), (WIDE, {"method": "cg"})],
)
def test_gauss_newton_is_the_pseudo_inverse(shape, settings):
    A, y, x = linear(shape)
    A[-1] = A[0]
    optimizer = optimizers.gauss_newton(cg_rtol=1e-12, **settings)
    update, state = updater(optimizer, x, residual_fn=lambda x: A @ x - y)
    # The cutoff is on the squares of the singular values.
    rcond = settings.get("cutoff", 1e-20) ** 0.5
    expected, _, rank, _ = np.linalg.lstsq(A, y - A @ x, rcond)
    assert rank < 4
    assert_close(update(A.T @ (A @ x - y), state)[0], expected, 1e-9)


@pytest.mark.parametrize("method", ["primal", "dual", "eigh", "cg"])
def test_the_generalised_matrix_is_the_hessian_of_softmax_regression(method):
    inputs = np.float32(linear((5, 2))[0])
    weights, labels = np.float32(linear((2, 3), 1)[0]), np.array([0, 1, 2, 2, 0])
    q = np.exp(inputs @ weights)
    q /= q.sum(1, keepdims=True)
    gradient = inputs.T @ (q - np.eye(3, dtype=np.float32)[labels]) / 5
    blocks = (
        np.kron(np.outer(x, x), np.diag(p) - np.outer(p, p))
        for x, p in zip(inputs, q, strict=True)
    )
    matrix = sum(blocks) / 5 + 0.05 * np.eye(6)
    update, state = updater(
        optimizers.scale_by_gauss_newton(0.05, method=method, cg_rtol=0.0),
        {"w": weights},
        model_fn=lambda params: {"logits": inputs @ params["w"]},
        loss_fn=lambda outputs: optax.softmax_cross_entropy_with_integer_labels(
            outputs["logits"], labels
        ).mean(),
    )
    found = update({"w": gradient}, state)[0]["w"]
    assert_close(found, np.linalg.solve(matrix, gradient.ravel()).reshape(2, 3), 1e-4)


def test_relative_damping_follows_the_kernel_and_cg_goes_on_from_its_last_result():
    core = optimizers.scale_by_gauss_newton(
        optax.constant_schedule(0.1), relative=True, method="cg", cg_steps=1
    )
    g = np.ones(3, np.float32)

    @jax.jit
    def update(scales, state):
        return core.update(g, state, g, residual_fn=lambda x: scales * x)

    state = core.init(g)
    for scales in np.float32([[3, 1, 1], [1, 2, 5]]):
        for _ in range(30):
            direction, state = update(scales, state)
        assert_close(state.damping, 0.1 * scales.max() ** 2, 1e-3)
        assert_close(direction, 1 / (scales**2 + 0.1 * scales.max() ** 2), 1e-2)


def test_a_step_that_is_not_finite_is_rejected_but_a_nan_gradient_shows():
    x = np.ones(2, np.float32)
    update, state = updater(
        optimizers.scale_by_gauss_newton(),
        x,
        model_fn=lambda x: x,
        loss_fn=lambda x: -(x**2).sum(),
    )
    direction, state = update(-2 * x, state)
    assert (direction.tolist(), state.rejected) == ([0, 0], 1)
    direction, state = update(np.nan * x, state)
    assert np.isnan(direction).all()
    assert np.isfinite(state.direction).all()


def test_the_line_search_halves_until_the_loss_falls():
    x = np.float32(3)
    optimizer = optimizers.levenberg_marquardt(damping=1e-9)
    update, state = updater(optimizer, x, residual_fn=jnp.arctan)
    gradient = np.arctan(x) / 10
    # The whole step, to -9.5, and half of it, to -3.2, both raise the loss.
    assert_close(update(gradient, state)[0], -10 * np.arctan(3) / 4)
    assert update(-gradient, state)[0] == 0


@pytest.mark.parametrize("name", ["levenberg_marquardt", "gauss_newton"])
def test_by_default_no_step_raises_the_loss_and_the_fixed_step_is_an_option(name):
    x, factory = np.float32(3), getattr(optimizers, name)
    ends = []
    for optimizer in factory(), factory(line_search=False):
        update, state = updater(optimizer, x, residual_fn=jnp.arctan)
        ends.append(abs(x + update(np.arctan(x) / 10, state)[0]))
    assert ends[0] < x < ends[1]


def test_after_the_switch_the_first_rests_and_the_second_starts_afresh():
    calls = []

    def residual_fn(x):
        jax.debug.callback(lambda: calls.append(1))
        return x

    x = np.float32([1, -2])
    first = optimizers.levenberg_marquardt(1.0, damping=1.0, line_search=False)
    optimizer = optimizers.switch_optimizer(first, optax.adam(0.1), 2)
    update, state = updater(optimizer, x, residual_fn=residual_fn)
    for expected in (-x / 2, -x / 2, -0.1 * np.sign(x), -0.1 * np.sign(x)):
        step, state = update(x, state)
        assert_close(step, expected, 1e-4)
    jax.effects_barrier()
    assert (len(calls), state.first[0].count, state.second[0].count) == (2, 2, 2)


def test_the_kernel_and_its_modes():
    A, r, x = (np.float32(x) for x in linear((130, 140)))
    kernel = optimizers.empirical_ntk(lambda x, A: A @ x**2 / 2, x, args=(A,))
    assert_close(kernel, (A * x) @ (A * x).T)
    vectors, singular, _ = np.linalg.svd(A[:3])
    found = optimizers.mode_errors(r[:3], A[:3] @ A[:3].T)
    assert_close(found, (singular**2, abs(r[:3] @ vectors)), 1e-4)


def test_frequency_errors_in_a_plane_are_those_of_the_fft():
    image = linear((6, 6))[0]
    points = np.indices((6, 6)).reshape(2, -1).T / 6
    found = jax.jit(optimizers.frequency_errors)(
        image.ravel(), points, np.array([[0, 0], [1, 2]])
    )
    spectrum = abs(np.fft.fft2(image)) / 36
    assert_close(found, np.array([spectrum[0, 0], 2 * spectrum[1, 2]]))


@pytest.mark.parametrize(
    ("message", "functions"),
    [
        ("got none of them", {}),
        ("got model_fn", {"model_fn": jnp.sin}),
        ("got residual_fn and loss_fn", {"residual_fn": jnp.sin, "loss_fn": jnp.sum}),
        (
            "loss_fn's result must be a scalar",
            {"model_fn": jnp.sin, "loss_fn": jnp.sin},
        ),
    ],
)
def test_a_wrong_description_of_the_loss_is_refused(message, functions):
    update, state = updater(optimizers.gauss_newton(), np.ones(2), **functions)
    with pytest.raises((TypeError, ValueError), match=message):
        update(np.ones(2), state)


def test_a_factorization_needs_damping():
    with pytest.raises(ValueError, match=r"damping.*got 0"):
        optimizers.levenberg_marquardt(damping=0.0)


def test_each_device_has_the_kernel_of_its_own_inputs():
    inputs = np.arange(12, dtype=np.float32).reshape(4, 3)

    @jax.shard_map(
        mesh=two_devices(), out_specs=jax.P("devices"), in_specs=jax.P("devices")
    )
    def kernel(x):
        return optimizers.empirical_ntk(lambda w: x @ w, jnp.zeros(3))

    assert_close(kernel(inputs), np.vstack([x @ x.T for x in np.split(inputs, 2)]))
