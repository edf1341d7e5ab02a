"""Logistic regression on a9a to f - f* < 1e-8, beside optimistix, SciPy and sklearn.

Each contender stops as soon as it has that accuracy, on the same dense matrix.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize
import scipy.special
import sklearn.linear_model

from benchmarks.harness import Figure, compare, data_file
from examples.solvers import _libsvm
from jaxopt_suite import solvers

_TARGET = 0.323379582465 + 1e-8
_BARS = {"L-BFGS, history 100": 2.5, "L-BFGS, default history": 2.5, "trust-exact": 1}
_MISS = "the Hessians dominate, and XLA has no symmetric product, as BLAS has"


def _race(rows: np.ndarray) -> dict[str, float]:
    (count, n), on_device = rows.shape, jnp.asarray(rows)
    singles, signs = rows.astype(np.float32), (-1.0) ** np.arange(count)
    features = rows * signs[:, None]

    def value_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        margins = rows @ x
        value = np.logaddexp(0, -margins).sum() + x @ x / 2
        return value / count, (x - scipy.special.expit(-margins) @ rows) / count

    def hessian(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        chances = scipy.special.expit(rows @ x.astype(rows.dtype))
        scaled = rows * np.sqrt(chances * (1 - chances))[:, None]
        return (scaled.T @ scaled + np.eye(n)) / count

    def reached(x: Any) -> bool:
        return value_and_gradient(np.asarray(x))[0] < _TARGET

    def fewest(solve: Callable[[int], Any], tries: range) -> Callable[[], Any]:
        steps = next(steps for steps in tries if reached(solve(steps)))
        return lambda: solve(steps)

    def ours(curvature: Any) -> Callable[[], Any]:
        return lambda: (
            solvers.regularized_newton(
                _libsvm.ridge_loss,
                np.zeros(n),
                args=(on_device,),
                curvature=curvature,
                target=_TARGET,
            ).x
        )

    def trust_exact(matrix: np.ndarray) -> Callable[[], Any]:
        def stop(intermediate_result: Any) -> None:
            if intermediate_result.fun < _TARGET:
                raise StopIteration

        return lambda: (
            scipy.optimize.minimize(
                value_and_gradient,
                np.zeros(n),
                jac=True,
                hess=lambda x: hessian(x, matrix),
                method="trust-exact",
                callback=stop,
                tol=0,
            ).x
        )

    def newton_cholesky(digits: int) -> np.ndarray:
        model = sklearn.linear_model.LogisticRegression(
            solver="newton-cholesky", fit_intercept=False, tol=10.0**-digits
        )
        return model.fit(features, signs).coef_[0]

    class Stopped(optx.LBFGS):
        def terminate(
            self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any
        ) -> Any:
            return (state.f_info.f < _TARGET) & ~state.first_step, state.result

    def lbfgs(history: int) -> Callable[[], Any]:
        solver = Stopped(rtol=0, atol=0, history_length=history)  # pyright: ignore[reportCallIssue]
        return lambda: (
            optx.minimise(
                _libsvm.ridge_loss, solver, jnp.zeros(n), on_device, max_steps=5000
            ).value
        )

    def check(results: dict[str, Any]) -> None:
        assert all(map(reached, results.values()))

    fast = solvers.WeightedGaussNewtonCurvature(
        _libsvm.hessian_factors, dtype=np.float32, regularizer_fn=_libsvm.ridge
    )
    contenders = {
        "ours, float32 curvature": ours(fast),
        "ours, defaults": ours("exact"),
        "L-BFGS, history 100": lbfgs(100),
        "L-BFGS, default history": lbfgs(10),
        "trust-exact": trust_exact(rows),
        "trust-exact, float32 Hessian": trust_exact(singles),
        "newton-cholesky": fewest(newton_cholesky, range(3, 12)),
    }
    return compare("Logistic regression on a9a", contenders, check_fn=check, rounds=3)


def run() -> Iterator[Figure]:
    if path := data_file("libsvm/a9a.bz2"):
        with jax.enable_x64(True):
            ours, _, *peers = _race(_libsvm.signed_rows(str(path))).items()
        for name, seconds in peers:
            yield Figure(
                f"regularized_newton: speed-up over {name}",
                seconds / ours[1],
                _BARS.get(name, -np.inf),
                known_miss=_MISS
                if name in ("L-BFGS, history 100", "trust-exact")
                else "",
            )
