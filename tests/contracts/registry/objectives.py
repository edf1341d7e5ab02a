import equinox as eqx
import jax
import numpy as np
import optax

from jaxopt_suite import objectives, optimizers
from tests.contracts.cases import Function, Solver, Transformation

EXEMPT = {
    "io.Audio": "a result type",
    "io.read_wav": "the rows are for text; tests/io cuts and damages its files",
    "optimizers.scale_by_p_adam": "a link of scrapl, which is held to the rows",
    "optimizers.scale_by_p_saga": "a link of scrapl, which is held to the rows",
    "objectives.ContrastiveState": "a state type",
    "objectives.NeuCLIPState": "a state type",
    "objectives.ScoreSolution": "a result type",
    "objectives.neuclip_init": "it takes no arrays; neuclip_loss's case calls it",
}
SGD = optax.sgd(0.1)
PAIRS = {"a": (4, 3), "b": (4, 3)}
MIXTURE = {"means": (3, 2), "target_mean": 2}
SAMPLES = {"means": (3, 2), "samples": (5, 2)}


def case(name, shapes, numbers=(), fn=None, *, keyed=False, kind=Function, **changes):
    def data(rng):
        key = {"key": rng.integers(2**32, size=2, dtype=np.uint32)} if keyed else {}
        return {k: rng.normal(size=x) for k, x in shapes.items()} | dict(numbers) | key

    fields = {
        "fn": fn or getattr(objectives, name),
        "data": data,
        "integers": tuple(shapes),
        "wrong": dict.fromkeys(shapes, np.ones(7)) | dict.fromkeys(dict(numbers), -1.0),
        "loss": lambda result: jax.tree.leaves(result)[0].sum(),
        "wrt": tuple(shapes),
        "exempt": {"E6": "it has no weights or masks"},
    }
    return kind(name=f"objectives.{name}", **fields | changes)


def on_mixture(loss_fn):
    return lambda means, **rest: loss_fn(objectives.GaussianMixtureScore(means), **rest)


def neuclip(prototypes, **rest):
    state = objectives.neuclip_init(3, 4, dtype=prototypes.dtype).remember(*prototypes)
    return objectives.neuclip_loss(state, **rest)


def train(weight, x, y, **settings):
    encoder = eqx.tree_at(lambda layer: layer.weight, LINEAR, weight)
    trainer = objectives.ContrastiveTrainer(SGD, **{"num_prototypes": 4} | settings)
    state, loss = trainer.step(trainer.init((encoder, encoder), x, y), x, y)
    return loss, state.encoders


def importance(weight, batch, **rest):
    encoder = eqx.tree_at(lambda layer: layer.weight, LINEAR, weight)
    return objectives.theta_importance(encoder, bowl, batch, **rest)


def bowl(theta, example, path):
    return ((theta - example) ** 2).sum() ** (1 + path / 2)


LINEAR = eqx.nn.Linear(3, 3, use_bias=False, key=jax.random.key(0))
TINY = objectives.JTFS(16, J=3, Q=(1, 1), J_fr=1, Q_fr=1, F=1)
SOUNDS = {"x": 16, "y": 16}
WARM = {"temperature": 0.5}
CASES = [
    case("clip_loss", PAIRS, WARM),
    case("exact_log_normalizers", PAIRS, WARM),
    case("neuclip_objective", PAIRS | {"alphas": (2, 4)}, WARM),
    case(
        "sogclr_loss",
        PAIRS | {"averages": (2, 4)},
        WARM | {"gamma": 0.5},
        static={"indices": np.arange(4)},
    ),
    case(
        "neuclip_loss",
        PAIRS | {"prototypes": (2, 4, 3)},
        WARM | {"learning_rate": 0.001, "max_weight": 9.0},
        neuclip,
        integers=("a", "b"),
        wrong={"a": np.ones((1, 3)), "temperature": 0.0, "restart_every": 0},
        wrt=("a", "b"),
        tolerance=1e-4,
    ),
    case(
        "NormalizerNetwork",
        {"prototypes": (2, 4, 3), "a": 3, "b": 3},
        WARM,
        lambda prototypes, **rest: objectives.NormalizerNetwork(*prototypes)(**rest),
        wrong={"a": np.ones(2), "temperature": 0.0},
        exempt={},
        padded=lambda data: (
            data | {"prototypes": np.pad(data["prototypes"], [(0, 0), (0, 2), (0, 0)])}
        ),
    ),
    case(
        "ContrastiveTrainer",
        {"weight": (3, 3), "x": (4, 3), "y": (4, 3)},
        WARM | {"prototype_learning_rate": 0.001},
        train,
        integers=("x", "y"),
        wrong={"method": "siglip", "temperature": 0.0, "num_prototypes": 0},
        tolerance=1e-4,
    ),
    case(
        "GaussianMixtureScore",
        {"means": (3, 2), "x": 2},
        {"t": 0.3},
        lambda means, **rest: objectives.GaussianMixtureScore(means)(**rest),
    ),
    case("population_score_loss", MIXTURE, {"t": 0.3}),
    case("large_noise_threshold", MIXTURE),
    case(
        "denoising_score_loss",
        SAMPLES,
        {"t": 0.3},
        on_mixture(objectives.denoising_score_loss),
        keyed=True,
    ),
    case(
        "implicit_score_loss",
        SAMPLES,
        {"t": 0.3},
        on_mixture(objectives.implicit_score_loss),
        keyed=True,
    ),
    case(
        "fit_score",
        {"means": (3, 2), "target": 2},
        {"t": 0.3},
        lambda max_steps=3, **rest: objectives.fit_score(num_steps=max_steps, **rest),
        kind=Solver,
        tolerances=(),
        settings={"t": -1.0},
        exempt={
            "E6": "it has no weights or masks",
            "S1": "it takes a fixed number of steps, and has no optimality test",
            "S2": "its loss has no scale to change",
            "S7": "it starts from means, and its history is a trajectory",
            "S8": "its components have unit variance, which fixes the units",
        },
    ),
    case("JTFS", {"x": 16}, fn=TINY),
    case("scrapl_loss", SOUNDS, static={"jtfs": TINY, "path": 3}),
    case("jtfs_loss", SOUNDS, static={"jtfs": TINY}),
    case("multiscale_stft_loss", SOUNDS, static={"sizes": (8,)}),
    case(
        "theta_importance",
        {"weight": (3, 3), "batch": (4, 3)},
        {"uniform_share": 0.1},
        importance,
        keyed=True,
        static={"num_paths": 2},
        integers=("batch",),
        wrt=(),
        wrong={"num_paths": 0, "uniform_share": 2.0, "key": 1},
    ),
    Transformation(
        name="optimizers.scrapl",
        factory=optimizers.scrapl,
        settings={"num_paths": 3, "b1": 0.9, "b2": 0.99, "weight_decay": 0.1},
        static_args=("num_paths",),
        extra_args=lambda grads, params: {"path": 1},
        refused=(("num_paths", 0), ("b1", 1.0), ("grad_scale", 0.0)),
        one_batch=True,
    ),
]
