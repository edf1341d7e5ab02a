import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_suite import layers, optimizers, solvers
from jaxopt_suite._core import checks
from tests.contracts.cases import Function, Solver, Transformation

EXEMPT = {
    "optimizers.scale_by_dto": "the first link of dto_kd, which is held to the rows",
    "optimizers.scale_by_gauss_newton": "the first link of both of its aliases",
}
FLAT = {"T8 state": "it solves one dense system, and its state is a vector of that"}


def least_squares(grads, params):
    return {"residual_fn": lambda params: params}


def each_gradient(grads, params):
    stacked = jax.tree.map(lambda x: jnp.stack([x, x + abs(x) / 2]), grads)
    return {"values": (1.0, 2.0), "loss_grads": stacked}


def both_losses(grads, params):
    def value_fn(params):
        return 1 + optax.tree.norm(params, squared=True), 2.0

    return {"values": value_fn(params), "value_fn": value_fn}


def amortized(learning_rate, logit_decay, min_weight=0.0):
    checks.scalar_or_schedule("learning_rate", learning_rate)
    settings = {"logit_decay": logit_decay, "min_weight": min_weight}
    return optimizers.dto_amortized(
        optax.sgd(learning_rate), normalize=True, **settings
    )


def switch(learning_rate, at_step):
    first = optimizers.restarted_sgdm(learning_rate)
    return optimizers.switch_optimizer(first, optax.sgd(learning_rate), at_step)


def two_losses(x, y):
    return (x * y).sum(), (x**2).sum()


def gradients(x, y, **settings):
    return optimizers.multi_value_and_grad(**{"loss_fn": two_losses} | settings)(x, y)


def weighted(values, state=None):
    state = state or optimizers.dto_amortized(optax.sgd(1.0)).init(values)
    return optimizers.dto_weighted_loss(values, state)


def feature_loss(weight, features, teacher_features):
    projector = layers.FeatureProjector(3, 4, key=jax.random.key(0))
    projector = eqx.tree_at(lambda x: x.weight, projector, weight)
    return projector.loss(features, teacher_features)


def network(params, inputs):
    return jnp.sin(inputs @ params)


def misfit(x, matrix, targets, weights):
    return weights * (matrix @ x + jnp.sin(matrix @ x) / 4 - targets)


def fit(x0, matrix, targets, weights, residual_fn=misfit, **settings):
    settings = {"args": (matrix, targets, weights)} | settings
    return solvers.least_squares_lm(residual_fn, x0, **settings)


def is_fitted(data, solution):
    matrix, weights = data["matrix"].astype(float), data["weights"]
    z = matrix @ np.asarray(solution.x)
    r = weights * (z + np.sin(z) / 4 - data["targets"])
    jacobian = (weights * (1 + np.cos(z) / 4))[:, None] * matrix
    return np.linalg.norm(np.linalg.lstsq(jacobian, r)[0]) < 2e-3


def pad(data, *names, value=0):
    def longer(x):
        return np.pad(x, [(0, 1)] + [(0, 0)] * (x.ndim - 1), constant_values=value)

    return data | {name: longer(data[name]) for name in names}


def gram(rng, count):
    vectors = 2 * rng.normal(size=(count, 8))
    return vectors @ vectors.T


CASES = [
    Transformation(
        name="optimizers.levenberg_marquardt",
        factory=optimizers.levenberg_marquardt,
        settings={"damping": 0.1, "method": "cg"},
        static_args=("cg_steps",),
        extra_args=least_squares,
        exempt=FLAT,
        refused=(
            ("damping", -1.0),
            ("method", "qr"),
            ("cg_steps", 0),
            ("cg_rtol", 1.0),
        ),
        one_batch=True,
    ),
    Transformation(
        name="optimizers.gauss_newton",
        factory=optimizers.gauss_newton,
        settings={"cutoff": 1e-3},
        static_args=("cg_steps",),
        extra_args=least_squares,
        exempt=FLAT,
        refused=(("cutoff", -1.0), ("method", "cg"), ("line_search", "yes")),
        one_batch=True,
    ),
    Transformation(
        name="optimizers.switch_optimizer",
        factory=switch,
        settings={"at_step": 1},
        refused=(("at_step", -1), ("at_step", 1.5)),
    ),
    Transformation(
        name="optimizers.dto_kd",
        factory=optimizers.dto_kd,
        settings={"min_weight": 0.1},
        static_args=("num_losses",),
        extra_args=each_gradient,
        refused=(
            ("num_losses", 1),
            ("min_weight", 0.6),
            ("max_norm", 0.0),
            ("b1", 1.5),
        ),
        one_batch=True,
    ),
    Transformation(
        name="optimizers.dto_amortized",
        factory=amortized,
        settings={"logit_decay": 0.1},
        extra_args=both_losses,
        refused=(("logit_decay", -1.0), ("min_weight", 0.6)),
        one_batch=True,
    ),
    Function(
        name="optimizers.multi_value_and_grad",
        fn=gradients,
        data=lambda rng: {"x": rng.normal(size=3), "y": 3 * rng.normal(size=3)},
        integers=("y",),
        wrong={"loss_fn": jnp.outer, "has_aux": 1},
        loss=lambda result: (result[2] ** 2).sum(),
        wrt=("x", "y"),
        padded=lambda data: pad(data, "x", "y"),
    ),
    Function(
        name="optimizers.dto_weighted_loss",
        fn=weighted,
        data=lambda rng: {"values": rng.uniform(1, 5, 2)},
        wrong={"values": np.ones(3), "state": (optax.EmptyState(),)},
        loss=np.sum,
        wrt=("values",),
        exempt={"E6": "the state fixes the number of losses"},
    ),
    Function(
        name="optimizers.distillation_loss",
        fn=optimizers.distillation_loss,
        data=lambda rng: {
            "student_logits": 5 * rng.normal(size=4),
            "teacher_logits": 5 * rng.normal(size=4),
            "temperature": 2.0,
        },
        integers=("teacher_logits",),
        wrong={"teacher_logits": np.ones(3), "temperature": 0.0},
        loss=np.sum,
        wrt=("student_logits", "temperature"),
        padded=lambda data: pad(
            data, "student_logits", "teacher_logits", value=-np.inf
        ),
    ),
    Function(
        name="layers.FeatureProjector",
        fn=feature_loss,
        data=lambda rng: {
            "weight": rng.normal(size=(4, 3)),
            "features": rng.normal(size=(2, 3)),
            "teacher_features": 3 * rng.normal(size=(2, 4)),
        },
        integers=("teacher_features",),
        wrong={"features": np.ones(4), "teacher_features": np.ones(4)},
        loss=np.sum,
        wrt=("weight", "features"),
        padded=lambda data: pad(data, "features", "teacher_features"),
    ),
    Function(
        name="optimizers.empirical_ntk",
        fn=lambda inputs, **more: optimizers.empirical_ntk(args=(inputs,), **more),
        static={"model_fn": network},
        data=lambda rng: {
            "params": rng.normal(size=3),
            "inputs": rng.normal(size=(2, 3)),
        },
        integers=("inputs",),
        wrong={"model_fn": 1, "params": "text"},
        loss=np.sum,
        wrt=("params", "inputs"),
        padded=lambda data: pad(data, "inputs"),
    ),
    Function(
        name="optimizers.mode_errors",
        fn=optimizers.mode_errors,
        data=lambda rng: {"residuals": 3 * rng.normal(size=3), "kernel": gram(rng, 3)},
        integers=("residuals",),
        wrong={"kernel": np.eye(2), "residuals": 1.0},
        loss=lambda result: result[1].sum(),
        wrt=("residuals",),
        padded=lambda data: (
            pad(data, "residuals") | {"kernel": np.pad(data["kernel"], (0, 1))}
        ),
    ),
    Function(
        name="optimizers.frequency_errors",
        fn=optimizers.frequency_errors,
        data=lambda rng: {
            "residuals": rng.normal(size=(2, 5)),
            "points": rng.uniform(size=5),
            "frequencies": rng.uniform(0, 2, 3),
        },
        integers=("frequencies",),
        wrong={"points": np.ones(4), "frequencies": np.ones((3, 2))},
        loss=np.sum,
        wrt=("residuals", "points"),
        padded=lambda data: pad(data, "residuals"),
    ),
    Solver(
        name="solvers.least_squares_lm",
        fn=fit,
        data=lambda rng: {
            "x0": rng.normal(size=2),
            "matrix": rng.normal(size=(6, 2)),
            "targets": 2 * rng.normal(size=6),
            "weights": rng.uniform(1, 2, 6),
            "damping": 1e-3,
        },
        integers=("x0", "targets"),
        settings={"damping": 0.0},
        wrong={
            "x0": np.ones(0),
            "residual_fn": lambda *_: (),
            "damping": 0.0,
            "method": "eigh",
            "scaling": True,
            "cg_steps": 0,
            "init": 1,
            "linear_solver": "lu",
        },
        loss=lambda solution: solution.value + (solution.x**3).sum(),
        wrt=("matrix", "targets"),
        padded=lambda data: pad(data, "matrix", "targets", "weights"),
        is_optimal=is_fitted,
        rescaled=lambda data, factor: data | {"weights": factor**0.5 * data["weights"]},
    ),
]
