import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_suite import editing
from tests.contracts.cases import Function

EXEMPT = {
    "editing.Adapter": "a protocol",
    "editing.EditResult": "a result type",
    "editing.Fact": "an argument of edit_facts",
    "editing.FactScores": "a result type",
    "editing.MergeCurve": "a result type",
    "editing.PivotEncoder": "a linear map of a user's encoder, tested with pivot_loss",
    "editing.Reference": "an argument of pivotal_sample",
    "editing.edit_facts": "reads text on the host",
    "editing.key_covariances": "reads text on the host",
    "editing.score_facts": "reads text on the host",
}
KEY, SGD = np.array([0, 1], np.uint32), optax.sgd(0.1)


def case(name, shapes, wrong, *, numbers=None, wrap=lambda fn: fn, **fields):
    """Draws positive arrays of some shapes. A list of shapes gives a list of arrays."""

    def draw(rng, shape):
        if isinstance(shape, list):
            return [draw(rng, x) for x in shape]
        return rng.uniform(0.1, 0.9, shape)

    defaults = {
        "loss": lambda result: optax.tree.sum(result),
        "wrt": tuple(shapes)[:1],
        "padded": lambda data: data,  # without weights or masks: finite gradients alone
    }
    return Function(
        name=f"editing.{name}",
        fn=wrap(getattr(editing, name)),
        data=lambda rng: {k: draw(rng, v) for k, v in shapes.items()} | (numbers or {}),
        wrong=wrong,
        **(defaults | fields),
    )


def squares(w, *others):
    return jnp.sum(w**2)


def denoiser(z, t, cond):
    return cond * z, z


def attending(z, t, cond):
    return cond * z, cond * z[..., 0]


def with_reference(fn):
    def sample(start, image, references=None, **options):
        references = references or [
            editing.Reference(image, np.ones((1, 1)), np.eye(2))
        ]
        return fn(start=start, references=references, **options)

    return sample


TUNED, IMAGE = {"base": (3,), "models": [(3,), (3,)]}, (2, 2, 2)
RATES = {"batch_size": 8.0, "momentum": 0.5, "noise_trace": 2.0}
CASES = [
    case(
        "interpolate", {"a": (3,), "b": (3,)}, {"b": np.ones(2)}, numbers={"alpha": 0.3}
    ),
    case(
        "average",
        {"models": [(3,), (3,)], "weights": (2,)},
        {"models": "text", "weights": np.ones(3)},
        padded=lambda x: {
            "models": [*x["models"]] * 2,
            "weights": np.pad(x["weights"], (0, 2)),
        },
    ),
    case("task_arithmetic", TUNED, {"scale": np.ones(3)}, numbers={"scale": 0.5}),
    case("ties_merge", TUNED, {"density": 0}, numbers={"scale": 0.5, "density": 0.5}),
    case(
        "match_weights",
        {"model": [(3,)], "reference": [(3,)]},
        {"axes": {"0": ["a", "b"]}, "max_steps": 0},
        static={"axes": {"0": ["hidden"]}},
        sensitive=("model",),
    ),
    case(
        "merge_curve",
        {"a": (3,), "b": (3,)},
        {"num_points": 4, "loss_fn": 1},
        static={"loss_fn": squares, "num_points": 3},
        tolerance=1e-4,
    ),
    case(
        "linear_cka",
        {"x": (4, 2), "y": (4, 2)},
        {"y": np.ones((3, 2))},
        integers=("x",),
    ),
    case(
        "branch_and_merge",
        {"model": (3,)},
        {"optimizer": "sgd", "trunk_steps": -1, "key": 0},
        static={
            "loss_fn": squares,
            "optimizer": SGD,
            "trunk_steps": 1,
            "branch_steps": 1,
            "key": KEY,
        },
    ),
    case(
        "effective_noise_scale", {"learning_rate": (2,)}, {"momentum": 1}, numbers=RATES
    ),
    case(
        "learning_rate_for_noise_scale",
        {"noise_scale": (2,)},
        {"batch_size": 0},
        numbers=RATES,
    ),
    case(
        "gradient_noise_trace",
        {"examples": (3, 2), "model": (2,)},
        {"examples": np.ones((1, 2)), "chunk_size": 0},
        static={"loss_fn": lambda w, x: (w @ x) ** 2, "chunk_size": 2},
    ),
    case(
        "memit_update",
        {"keys": (2, 2), "residuals": (2, 1)},
        {"residuals": np.ones((3, 1)), "weight": -1},
        numbers={"covariance": np.eye(2), "weight": 0.5},
        wrt=(),
        exempt={"E6": "it refuses a derivative"},
    ),
    case(
        "region_masks",
        {"cross_attention": (1, 3), "self_attention": (3, 3)},
        {"self_attention": np.ones((2, 2)), "threshold": 2},
        static={"num_steps": 1},
        sensitive=(),
        wrt=(),
        exempt={"E3": "a mask is boolean", "E6": "a mask has no derivative"},
    ),
    case(
        "feature_match_score",
        {"features": IMAGE, "reference_features": IMAGE},
        {"mask": np.ones(2), "window": -1},
        numbers={"region": np.eye(2, dtype=bool), "mask": np.ones((1, 1), bool)},
        padded=lambda x: (
            x
            | {
                k: np.pad(x[k], [(0, 2)] * 2 + [(0, 0)] * (x[k].ndim - 2))
                for k in ("features", "region")
            }
        ),
    ),
    case(
        "pivot_loss",
        {"cond": (), "image": IMAGE, "mask": (2, 2)},
        {"image": np.ones(2), "localization_weight": -1},
        static={"denoiser": attending, "alphas_cumprod": [0.5], "key": KEY},
    ),
    case(
        "coarse_pivot",
        {"draft": IMAGE},
        {"blur": 0, "alpha_cumprod": 2},
        static={"alpha_cumprod": 0.5, "key": KEY},
    ),
    case(
        "pivotal_sample",
        {"start": IMAGE, "image": IMAGE, "cond": ()},
        {"timesteps": [0, 1], "references": [1], "reference_step": 2, "strength": -1},
        wrap=with_reference,
        static={
            "denoiser": denoiser,
            "alphas_cumprod": [0.9, 0.5],
            "timesteps": [0],
            "key": KEY,
        },
        tolerance=1e-4,
    ),
]
