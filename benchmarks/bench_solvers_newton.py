"""Logistic regression on a9a to f - f* < 1e-8, beside optimistix, SciPy and sklearn.

Each contender stops as soon as it has that accuracy. The features are dense in one
race, and sparse in the other.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize
import scipy.sparse
import scipy.special
import sklearn.linear_model
from jax.experimental.sparse import BCOO

from benchmarks.harness import Figure, compare, data_file
from examples.solvers import _libsvm
from jaxopt_suite import solvers

_TARGET = 0.323379582465 + 1e-8
_AUTODIFF = "a Hessian by autodiff is two full products, where BLAS needs half of one"
_GRADIENTS = "half the time is JAX's sparse gradient, which scatters"


def _race(rows: np.ndarray) -> tuple[dict[str, float], dict[str, float]]:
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

    def ours(curvature: Any, data: Any = on_device) -> Callable[[], Any]:
        return lambda: (
            solvers.regularized_newton(
                _libsvm.ridge_loss,
                np.zeros(n),
                args=(data,),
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

    def scikit_learn(solver: Any, data: Any) -> Callable[[], Any]:
        def fit(digits: int) -> np.ndarray:
            model = sklearn.linear_model.LogisticRegression(
                solver=solver, fit_intercept=False, tol=10.0**-digits
            )
            return model.fit(data, signs).coef_[0]

        return fewest(fit, range(3, 12))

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
        "newton-cholesky": scikit_learn("newton-cholesky", features),
    }
    dense = compare("Logistic regression on a9a", contenders, check_fn=check, rounds=3)
    contenders = {"ours": ours(fast, BCOO.fromdense(on_device, n_batch=1))} | {
        solver: scikit_learn(solver, scipy.sparse.csr_matrix(features))
        for solver in ("newton-cholesky", "newton-cg", "liblinear")
    }
    return dense, compare("With sparse features", contenders, check_fn=check, rounds=3)


def run() -> Iterator[Figure]:
    if not (path := data_file("libsvm/a9a.bz2")):
        return
    with jax.enable_x64(True):
        dense, sparse = _race(_libsvm.signed_rows(str(path)))
    fast, plain = "ours, float32 curvature", "ours, defaults"
    for ours, peer, bar, cause in (
        (fast, "trust-exact", 1.5, ""),
        (fast, "trust-exact, float32 Hessian", 1, ""),
        (fast, "L-BFGS, history 100", 2.5, ""),
        (plain, "trust-exact", 1.5, _AUTODIFF),
    ):
        label = f"regularized_newton ({ours}): speed-up over {peer}"
        yield Figure(label, dense[peer] / dense[ours], bar, known_miss=cause)
    ours, *peers = sparse.values()
    label = "regularized_newton, sparse: speed-up over scikit-learn's best"
    yield Figure(label, min(peers) / ours, 2, known_miss=_GRADIENTS)
