import math
from fractions import Fraction

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from sklearn.linear_model import LinearRegression, QuantileRegressor
from sklearn.metrics import mean_pinball_loss

from jaxopt_suite import conformal
from tests.support import assert_close

KEY = jax.random.key(0)


def data(n=400, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 2))
    return X, X @ [2, -1] + (1.2 + X[:, 0]) * rng.normal(size=n)


@pytest.mark.parametrize("wide", [False, True])
def test_the_rank_is_that_of_exact_arithmetic(wide):
    scores, sizes, permille = (
        np.arange(1.0, 1001),
        np.arange(1001),
        [1, 10, 50, 100, 180, 290, 570, 999],
    )

    def rank(alpha, m):
        return conformal.conformal_quantile(scores, alpha, mask=scores <= m)

    with jax.enable_x64(wide):
        found = jax.vmap(jax.vmap(rank, (None, 0)), (0, None))(
            np.divide(permille, 1000), sizes
        )
    ranks = np.array(
        [
            [math.ceil((1 - Fraction(x, 1000)) * int(m + 1)) for m in sizes]
            for x in permille
        ]
    )
    np.testing.assert_array_equal(found, np.where(ranks > sizes, np.inf, ranks))


@pytest.mark.parametrize("m", [100, 199, 200, 333])
def test_intervals_equal_mapies(m):
    X, y = data()
    line = LinearRegression().fit(X, y)
    peer = SplitConformalRegressor(line, 0.9, prefit=True).conformalize(X[:m], y[:m])
    found = conformal.calibrate(
        lambda x: x @ line.coef_ + line.intercept_, X[:m], y[:m], alpha=0.1
    )
    assert_close(np.stack(found.interval(X), 1), peer.predict_interval(X)[1][..., 0])


def test_training_reaches_the_least_pinball_loss():
    X, y = data()
    levels = 0.1, 0.5, 0.9
    model = conformal.fit_quantiles(eqx.nn.Linear(2, 3, key=KEY), X, y, levels, key=KEY)
    found = conformal.pinball_loss(jax.vmap(model)(X), y[:, None], levels).mean(0)
    for level, loss in zip(levels, found.tolist(), strict=True):
        exact = QuantileRegressor(quantile=level, alpha=0).fit(X, y).predict(X)
        assert loss == pytest.approx(mean_pinball_loss(y, exact, alpha=level), 1e-3)


def test_one_pass_is_projected_sgd():
    X, y = data(50)
    model = eqx.nn.Linear(2, "scalar", use_bias=False, key=KEY)
    theta = np.array(model.weight[0], float)
    for k, i in enumerate(np.array(jax.random.permutation(KEY, 50))):
        theta -= 2 / (k + 1) * ((y[i] < theta @ X[i]) - 0.8) * X[i]
        theta /= max(1, np.linalg.norm(theta) / 0.7)
    settings = {"num_steps": 50, "batch_size": 1, "average": False, "radius": 0.7}
    optimizer = optax.sgd(lambda k: 2 / (k + 1))
    found = conformal.fit_quantiles(
        model, X, y, 0.8, key=KEY, optimizer=optimizer, **settings
    )
    assert_close(found.weight[0], theta)


def test_units_and_a_wild_label_do_not_matter():
    (X, y), (rows, labels) = data(), data(4000, 1)
    coverage, length = conformal.fit_conformal(X, y, alpha=0.1, key=KEY).evaluate(
        rows, labels
    )
    assert 0.85 < coverage < 0.95
    assert length < 1.15 * 2 * 1.645 * 1.2  # the true quantiles' mean distance

    def moved(X, y):
        return X * [1e-20, 1e20] + [1e-18, 0], 1e-6 * y + 1e-4

    y[:4] = 1e9
    found = conformal.fit_conformal(*moved(X, y), alpha=0.1, key=KEY).evaluate(
        *moved(rows, labels)
    )
    assert_close((found[0], 1e6 * found[1]), (coverage, length), 0.1)


def test_a_network_gives_shorter_intervals_for_a_curve_and_survives_saving(tmp_path):
    x, noise = np.random.default_rng(0).uniform(-1, 1, (2, 2000))
    y = np.sin(6 * x) + 0.1 * noise
    model = eqx.nn.MLP("scalar", "scalar", 16, 2, key=KEY)
    found = conformal.fit_conformal(x, y, alpha=0.1, key=KEY, method="cmr", model=model)
    eqx.tree_serialise_leaves(tmp_path / "model", found)
    blank = jax.tree.map(lambda x: 0 * x if eqx.is_array(x) else x, found)
    coverage, length = eqx.tree_deserialise_leaves(tmp_path / "model", blank).evaluate(
        x, y
    )
    assert 0.87 < coverage < 0.93
    assert length < 0.25


def test_labels_that_tie_are_covered():
    for x, y in np.random.default_rng(0).normal(size=(50, 2)) * [100, 1]:
        rows, labels = np.full(20, x), np.full(20, y)
        assert (
            conformal.calibrate(abs, rows, labels, alpha=0.1).evaluate(rows, labels)[0]
            == 1
        )


def test_too_few_rows_give_infinite_intervals_and_crossed_ends_a_point():
    for m in 0, 8:
        found = conformal.calibrate(abs, np.ones(m), np.ones(m), alpha=0.1)
        assert np.array(found.interval(1)).tolist() == [-np.inf, np.inf]
    found = conformal.calibrate(
        lambda x: [-x, x], np.full(9, 5), np.zeros(9), alpha=0.1
    )
    assert np.array(found.interval(1)).tolist() == [0, 0]


def test_a_nan_label_is_never_dropped():
    X, y = data(20)
    fit = jax.jit(
        lambda y: conformal.fit_conformal(
            X, y, alpha=0.5, key=KEY, num_steps=1, batch_size=1
        )
    )
    for row in range(20):
        bad = np.where(np.arange(20) == row, np.nan, y)
        with pytest.raises(ValueError, match=f"y must be finite, got nan in row {row}"):
            conformal.fit_conformal(X, bad, alpha=0.1, key=KEY)
        assert np.isnan(fit(bad).evaluate(X, y)).all()


def test_the_bound_and_its_regimes():
    value, regime = conformal.efficiency_bound(
        10_000, 400, np.array([0.2, 0.05, 0.005])
    )
    assert_close(value, 0.06 + np.array([0.0025, 0.04, 4]) + np.exp([-16, -1, -0.01]))
    assert regime.tolist() == list(conformal.Regime)


@pytest.mark.parametrize(
    ("alpha", "train", "informative"),
    [
        (0.2, 2440, True),
        (0.05, 2520, True),
        (0.01, 2000, False),
        (1 / 3000, 1001, False),
        (1e-5, 2000, False),
    ],
)
def test_the_recommended_split(alpha, train, informative):
    split = conformal.recommend_split(4000, alpha)
    assert abs(split.train_size - train) <= (20 if informative else 0)
    assert split.train_size + split.calibration_size == 4000
    assert split.informative == informative
    assert np.isinf(split.bound) == (alpha < 1 / 4000)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_point_predictions_get_mapie_s_intervals(offset):
    X, y = data()
    y += offset
    model = LinearRegression().fit(X[:100], y[:100])
    peer = SplitConformalRegressor(model, 0.9).conformalize(X[100:300], y[100:300])
    expected = peer.predict_interval(X[300:])[1][..., 0]
    predicted = model.predict(X)
    for form in predicted, predicted[:, None], pd.Series(predicted):
        found = conformal.calibrate_predictions(form[100:300], y[100:300], alpha=0.1)
        ends = np.stack(found.interval(form[300:]), 1)
        np.testing.assert_allclose(ends, expected, 0, 2e-6)
    covered = (expected[:, 0] <= y[300:]) & (y[300:] <= expected[:, 1])
    assert_close(
        found.evaluate(predicted[300:], y[300:]),
        (covered.mean(), np.diff(expected).mean()),
    )
    with pytest.raises(ValueError, match="one number for each row"):
        found.interval((predicted, predicted))
    for given in model, model.predict:
        with pytest.raises(TypeError, match="use calibrate_predictions"):
            conformal.calibrate(given, X, y - offset, alpha=0.1)


def test_a_pair_of_quantiles_gets_mapie_s_intervals():
    X, y = data()
    models = [
        QuantileRegressor(quantile=level, alpha=0).fit(X[:100], y[:100])
        for level in (0.05, 0.95, 0.5)
    ]
    peer = ConformalizedQuantileRegressor(models, 0.9, prefit=True)
    peer.conformalize(X[100:300], y[100:300])
    expected = peer.predict_interval(X[300:], symmetric_correction=True)[1][..., 0]
    known, new = (
        tuple(x.predict(z) for x in models[:2]) for z in (X[100:300], X[300:])
    )
    found = conformal.calibrate_predictions(known, y[100:300], alpha=0.1)
    for form in new, np.stack(new, 1):
        assert_close(np.stack(found.interval(form), 1), expected)
    with pytest.raises(ValueError, match="a lower and an upper quantile"):
        found.interval(new[0])


def test_a_frame_s_columns_are_read_and_remembered():
    X, y = data()
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0}).convert_dtypes()
    plain = frame.to_numpy(float)
    for fitted in (
        conformal.calibrate(lambda x: x[0] - x[1], frame, pd.Series(y), alpha=0.1),
        conformal.fit_conformal(frame, y, alpha=0.1, key=KEY, num_steps=5),
    ):
        assert_close(fitted.evaluate(frame, y), fitted.evaluate(plain, y))
        assert_close(fitted.interval(frame.iloc[3]), fitted.interval(plain[3]))
        for other in frame[["b", "a"]], frame.iloc[3][::-1]:
            with pytest.raises(ValueError, match="in another order"):
                fitted.interval(other)
        with pytest.raises(ValueError, match=r"\['c'\] unseen and \['b'\] missing"):
            fitted.evaluate(frame.rename(columns={"b": "c"}), y)
    frame.loc[7, "b"] = pd.NA
    with pytest.raises(ValueError, match="got nan in row 7"):
        fitted.evaluate(frame, y)
    with pytest.raises(TypeError, match="in the column 'b'"):
        fitted.interval(frame.assign(b="text"))


def test_a_frame_of_quantiles_keeps_its_order():
    ends = pd.DataFrame({"low": np.full(30, -1.6), "high": 1.6})
    found = conformal.calibrate_predictions(ends, np.linspace(-2, 2, 30), alpha=0.1)
    with pytest.raises(ValueError, match="another order"):
        found.interval(ends[["high", "low"]])


def test_digits_that_float32_would_lose_are_refused():
    seconds, key = np.arange(600), jax.random.key(0)
    X = np.c_[seconds, seconds + 1_700_000_000]
    with pytest.raises(ValueError, match=r"X must keep its digits.* in column 1"):
        conformal.fit_conformal(X, seconds, alpha=0.1, key=key)
    with pytest.raises(ValueError, match="y must keep its digits"):
        conformal.fit_conformal(seconds, seconds / 10 + 1e7, alpha=0.1, key=key)
