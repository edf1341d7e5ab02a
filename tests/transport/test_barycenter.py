import functools

import jax
import numpy as np
import pytest

from jaxopt_suite import Status, transport
from tests.support import assert_close
from tests.transport import oracles
from tests.transport.oracles import half_squares, normalized, objective, ot

DENSITIES = np.random.default_rng(0).uniform(size=(3, 5, 7)).astype("f") ** 6
WEIGHTS = np.float32([0.3, 0.5, 0.2])
solve = functools.partial(transport.sobolev_barycenter, max_steps=1000, history=True)


@functools.cache
def least():
    return oracles.least_objective(DENSITIES, WEIGHTS)


@pytest.mark.parametrize("method", ["balanced", "parallel", "sequential", "random"])
def test_each_scheme_brackets_the_linear_program(method):
    more = {"key": jax.random.key(0), "max_steps": 4000} if method == "random" else {}
    found = solve(DENSITIES, WEIGHTS, method=method, rtol=0, **more).check()
    assert 0.99 * least() < found.lower_bound <= least() * (1 + 1e-6)
    assert objective(found.x, DENSITIES, WEIGHTS) < 1.01 * least()
    assert_close(found.x.sum(), 1)
    potentials = np.reshape(found.potentials, (3, 1, -1))
    transforms = (half_squares((5, 7)) - potentials).min(-1)
    duals = [normalized(x) @ h for x, h in zip(DENSITIES, transforms, strict=True)]
    assert_close(WEIGHTS @ duals, found.value)
    assert abs(WEIGHTS @ potentials[:, 0]).max() < 1e-7


def test_the_parallel_step_is_the_papers():
    found = solve(
        DENSITIES,
        WEIGHTS,
        method="parallel",
        learning_rate=lambda t: 0.1 + t,
        max_steps=1,
    )
    mu = DENSITIES / DENSITIES.mean((1, 2), keepdims=True)
    assert_close(found.potentials[0], 0.03 * transport.poisson_neumann(mu[1] - mu[0]))


def test_point_masses_need_no_tuning():
    spikes = np.zeros_like(DENSITIES)
    spikes[0, 0, 0] = spikes[1, 4, 0] = spikes[2, 2, 6] = 1
    found = solve(spikes, np.ones(3, "f")).check()
    assert found.x[2, 2] > 0.95
    assert_close(
        found.value, objective(np.eye(35)[16].reshape(5, 7), spikes, [1] * 3), 1e-2
    )


def test_brightness_and_units_change_nothing():
    images = (255 * DENSITIES).astype(np.uint8)
    expected = solve(images, WEIGHTS).check()
    assert expected.steps < 1000
    for factor in (2.0**-100, 2.0**119):
        assert_close(
            solve(list(factor * images.astype("f")), 8 * WEIGHTS).x, expected.x
        )
    for side in (1e-6, 1e6):
        found = solve(images, WEIGHTS, spacing=side).check()
        assert_close(found.value / (7 * side) ** 2, expected.value, 5e-3)


def test_a_density_without_weight_is_padding():
    weights, emptied = (
        np.float32([0, 1, 2]),
        DENSITIES * np.float32([0, 1, 1])[:, None, None],
    )
    assert_close(solve(emptied, weights).x, solve(DENSITIES, weights).x)
    alone = solve(DENSITIES, np.float32([0, 1, 0])).check()
    assert_close(alone.x.ravel(), normalized(DENSITIES[1]))
    same = solve(DENSITIES[:1] * np.float32([1, 3, 7])[:, None, None], WEIGHTS).check()
    assert_close(same.x.ravel(), normalized(DENSITIES[0]))


def test_too_large_a_step_is_no_success():
    assert solve(DENSITIES, WEIGHTS, learning_rate=1e4).status == Status.MAX_STEPS


def test_a_warm_start_goes_on_and_history_follows_it(capfd):
    first = solve(DENSITIES, WEIGHTS)
    again = solve(DENSITIES, WEIGHTS, init=first, progress=True).check()
    jax.effects_barrier()
    steps, trace = int(again.steps), np.asarray(again.history.value)
    assert f"{steps}/{steps}" in capfd.readouterr().err
    assert steps < first.steps
    assert trace[0] >= first.value * (1 - 1e-6)
    assert trace[steps - 1] == again.value
    assert np.isnan(trace[steps:]).all()
    assert objective(again.x, DENSITIES, WEIGHTS) < 1.01 * least()


@pytest.mark.parametrize(
    ("densities", "weights", "cause"),
    [
        ([[1, 2], [1, -1]], None, r"densities\[1\] must not be negative"),
        ([[0, 0], [1, 1]], None, r"densities\[0\] must have some mass"),
        (
            [np.ones((2, 3)), np.ones((3, 2))],
            None,
            r"one shape, got \[\(2, 3\), \(3, 2",
        ),
        ([1.0, 2.0], None, "densities must have shape"),
        (np.ones((2, 2)), [1, -1], "weights must not be negative"),
        (np.ones((2, 2)), [0, 0], "weights must have some mass"),
    ],
)
def test_bad_input_is_refused_with_the_cause(densities, weights, cause):
    with pytest.raises(ValueError, match=cause):
        transport.sobolev_barycenter(densities, weights)


def test_the_barycenter_refuses_a_derivative():
    with pytest.raises(TypeError, match="no derivative"):
        jax.eval_shape(jax.grad(lambda x: solve(x).value), DENSITIES)


@jax.jit
def distance(pair, rtol):
    def value(pair):
        found = transport.grid_wasserstein(*pair, rtol=rtol, max_steps=3000)
        return found.value, found

    return jax.grad(value, has_aux=True)(pair)


def exact_distance(pair):
    return (2 * objective(pair[0], pair[1:], [1])) ** 0.5


def faint_pairs():
    near, far = np.eye(35, dtype="f")[[0, 34]].reshape(2, 5, 7)
    yield from (np.stack([near, near + mass * far]) for mass in (1e-3, 1e-5))
    yield np.stack([near + 1e-3 * far, near])
    yield from (DENSITIES[:2] + level for level in (10, 30, 100, 1e4))


def test_a_little_mass_far_away_is_counted():
    for pair in [*faint_pairs()][:3]:
        assert_close(distance(pair, 3e-4)[1].value, exact_distance(pair), 1e-2)


def test_a_faint_difference_is_resolved_or_is_no_success():
    for pair in faint_pairs():
        found = distance(pair, 3e-4)[1]
        assert not found.success or found.value > 0.97 * exact_distance(pair)
        densities, weights = pair[[0, 1, 1]], np.float32([1, 1, 0])
        found = solve(densities, weights)
        reached = objective(found.x, densities, weights)
        assert not found.success or found.value > 0.94 * reached


def test_a_start_from_an_unrelated_problem_is_cold():
    other = solve(DENSITIES[::-1], WEIGHTS)
    found = solve(DENSITIES, WEIGHTS, init=other, progress=True).check()
    assert_close(found.value, least(), 1e-2)
    other = distance(DENSITIES[[1, 0]], 3e-4)[1]
    found = transport.grid_wasserstein(*DENSITIES[:2], init=other).check()
    assert_close(found.value, exact_distance(DENSITIES[:2]), 1e-2)


def test_the_distance_and_its_gradient_are_the_linear_programs():
    pair = DENSITIES[:2] + 0.01
    slopes, found = distance(pair, 0.0)
    cost, log = ot.emd2(*map(normalized, pair), 2 * half_squares((5, 7)), log=True)
    assert 0.998 * cost**0.5 < found.check().value <= cost**0.5 * (1 + 1e-6)
    for x, slope, dual in zip(pair, slopes, (log["u"], log["v"]), strict=True):
        expected = (dual - dual @ normalized(x)) / (2 * cost**0.5 * x.sum())
        assert_close(slope.ravel(), expected, 0.1)

    slopes, found = distance(pair[[0, 0]], 0.0)
    assert found.check().value == 0
    assert not slopes.any()
    assert_close(found.x, (np.stack(np.indices((5, 7)), -1) + 0.5) / 7)
    for factor, status in (
        (0, "INVALID_INPUT"),
        (-1, "INVALID_INPUT"),
        (np.nan, "NON_FINITE"),
    ):
        slopes, found = distance(pair * np.float32([1, factor])[:, None, None], 0.0)
        assert found.status == Status[status]
        assert np.isnan(found.value)
        assert not slopes.any()


def test_each_channel_has_its_own_barycenter():
    images = np.stack([DENSITIES, 3 * DENSITIES[::-1]], -1)
    found = solve(images, WEIGHTS, channel_axis=-1).check()
    shares = WEIGHTS @ (images.sum((1, 2)) / images.sum((1, 2, 3))[:, None])
    alone = [solve(images[..., c], WEIGHTS) for c in range(2)]
    assert_close(found.x.sum((0, 1)), shares)
    for c, expected in enumerate(alone):
        cost = objective(found.x[..., c], images[..., c], WEIGHTS)
        assert expected.value <= cost < 1.02 * expected.value
    assert_close(found.value, shares @ np.array([x.value for x in alone]), 1e-2)
    assert found.history.value[found.steps - 1] == found.value
    first = solve(np.moveaxis(images, -1, 1), WEIGHTS, channel_axis=1)
    assert_close(np.moveaxis(first.x, 0, -1), found.x)
    with pytest.raises(ValueError, match="channel_axis must be an axis"):
        solve(images, channel_axis=0)


def test_red_and_blue_meet_as_purple():
    images = np.zeros((3, 5, 7, 3), np.uint8)
    images[0, 2, 0, 0] = images[1, 2, 6, 2] = 255
    found = solve(images, np.float32([1, 1, 0]), channel_axis=-1).check()
    assert not found.x[..., 1].any()
    assert_close(found.x[2, 3], [0.5, 0, 0.5], 0.02)
