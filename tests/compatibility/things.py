"""All that users store: how to make a small one, and how to go on from it.

Once a thing is recorded, its recipe must stay as it is. So must the shapes and settings
of the contract's cases, from which the optimizers and solvers come.
"""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_suite import (
    conformal,
    distributed,
    editing,
    layers,
    manifolds,
    objectives,
    pretrained,
    qp,
    rl,
    rotations,
    search,
    sets,
    solvers,
    transport,
)
from jaxopt_suite.pretrained import _unet
from jaxopt_suite.pretrained._files import Settings
from tests.compatibility import layouts
from tests.contracts.cases import Solver, Transformation, registry
from tests.contracts.test_transformations import draw, stepper

KEY = jax.random.key(0)
ROWS = np.random.default_rng(0).normal(size=(12, 3)).astype("f4")
POINT = ROWS[0]


@dataclasses.dataclass(frozen=True)
class Thing:
    name: str
    make: Callable
    # Takes what `make` returns, and gives arrays that depend on it.
    use: Callable
    tolerance: float = 1e-4


def _optimizer(case):
    def step(carry, seed):
        return stepper(case, case.make())(*carry, draw(seed))

    def make():
        return functools.reduce(step, (1, 2, 3), (draw(0), case.make().init(draw(0))))

    def use(carry):  # the change, which the parameters' size would hide
        return jax.tree.map(jnp.subtract, step(carry, 4)[0], carry[0])

    return Thing(case.name, make, jax.jit(use), max(1e-3, 100 * case.tolerance))


def _stacked(name):
    factory = layouts.OPTIMIZERS[name]
    return Thing(
        f"optimizers.{name}:stacked",
        lambda: layouts.make(factory()),
        lambda state: layouts.use(factory(), state),
        1e-3,
    )


def _solver(case):
    def use(solution):
        again = case(case.sample(0), init=solution)
        return again.x, again.success, again.steps <= case.warm_steps

    return Thing(case.name, lambda: case(case.sample(0)), use, 100 * case.tolerance)


def _search(name, searcher, f):
    def go(init):
        start = {"key": KEY} if init is None else {"init": init}
        return search.maximize(f, searcher(), num_steps=2, **start)

    def use(solution):
        return searcher().ask(solution.state), solution.evaluations

    return Thing(f"search.{name}", lambda: go(None), use)


def _stepped(name, method, init_fn, step_fn):
    def make():
        return step_fn(method(), init_fn(method()))

    def use(state):
        return eqx.filter(step_fn(method(), state), eqx.is_array)

    return Thing(name, make, eqx.filter_jit(use), 1e-3)


def _module(name, make, *inputs):
    return Thing(name, make, eqx.filter_jit(lambda module: module(*inputs)))


def _linear():
    return eqx.nn.Linear(3, 2, key=KEY)


def _language_model(kind):
    sizes = {"vocabulary_size": 4, "width": 4, "num_heads": 1, "max_length": 4}
    model = pretrained.random_language_model(kind, key=KEY, **sizes)
    model = pretrained.add_lora(model, 1, key=KEY)
    return jax.tree.map(lambda x: x + 0.1, model)


def _small_unet():
    sizes = {
        "sample_size": 2,
        "in_channels": 1,
        "layers_per_block": 1,
        "norm_num_groups": 1,
    }
    levels = {
        "block_out_channels": [4, 2],
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
        "up_block_types": ["UpBlock2D", "UpBlock2D"],
    }
    schedule = {"beta_start": 0.1, "beta_end": 0.2, "num_train_timesteps": 2}
    config, schedule = (
        Settings(sizes | levels, ValueError),
        Settings(schedule, ValueError),
    )
    rng = np.random.default_rng(0)
    parts = _unet._Parts(
        config, lambda _, *shape: rng.normal(0, 0.3, shape).astype("f4")
    )
    return _unet._build(config, schedule, parts, -2)


def _policy():
    return qp.DeepFlexQP(key=KEY, hidden_size=2)


def policy_steps(policy):
    return qp.solve_qp(np.eye(3, dtype="f4"), POINT, lb=0, policy=policy, max_steps=2).x


_SEARCHES = [
    _search(
        f"GenBO:{type(proposal).__name__}",
        lambda proposal=proposal: search.GenBO(
            proposal, max_evaluations=16, batch_size=4, fit_steps=3
        ),
        lambda x: -((x - 1.0) ** 2).sum(),
    )
    for proposal in (
        search.MeanFieldCategorical(2, 3),
        search.AutoregressiveCategorical(2, 3, key=KEY, width=2),
        search.GaussianMixture(np.zeros(2, "f4"), key=KEY, num_components=2),
    )
] + [
    _search(
        "Sprig",
        lambda: search.Sprig(
            4, max_evaluations=16, batch_size=4, population_size=4, max_length=2
        ),
        lambda x: x.sum() / 3,
    ),
    _search(
        "CMAMAE",
        lambda: search.CMAMAE(
            np.zeros(2, "f4"),
            bounds=[[-2, 2]] * 2,
            cells=3,
            num_emitters=1,
            emitter_size=4,
        ),
        lambda x: (-(x**2).sum(), x),
    ),
    _search(
        "AutoQD",
        lambda: search.AutoQD(
            np.zeros(2, "f4"),
            step_dim=1,
            cells=2,
            num_features=3,
            num_emitters=1,
            emitter_size=4,
        ),
        lambda x: (-(x**2).sum(), x[:, None]),
    ),
]
_LOOPS = [
    _stepped(
        "solvers.F2SA",
        lambda: solvers.F2SA(
            lambda x, y: (y - 3) ** 2, lambda x, y: (y - x) ** 2, inner_optimizer=0.2
        ),
        lambda method: method.init(0.0, 0.0),
        lambda method, state: method.step(state)[0],
    ),
    _stepped(
        "distributed.ICGM",
        lambda: distributed.ICGM(lambda x, own: ((x - own) ** 2).sum()),
        lambda method: method.init(POINT, ROWS, key=KEY),
        lambda method, state: method.step(state, ROWS, key=KEY),
    ),
    *(
        _stepped(
            f"objectives.ContrastiveTrainer:{method}",
            functools.partial(
                objectives.ContrastiveTrainer, optax.sgd(0.1), method=method, **settings
            ),
            lambda trainer: trainer.init((_linear(), _linear()), ROWS, ROWS),
            lambda trainer, state, indices=indices: trainer.step(
                state, ROWS, ROWS[::-1], indices
            )[0],
        )
        for method, settings, indices in [
            ("neuclip", {"num_prototypes": 4, "inner_steps": 1}, None),
            ("moving_average", {"num_pairs": 12}, np.arange(12)),
        ]
    ),
    Thing(
        "rl.ActiveDPOState",
        lambda: rl.active_dpo_init(3, features=ROWS[:4]),
        lambda state: rl.active_dpo_select(state, ROWS, 2),
    ),
]
_CONSTRAINTS = [sets.Equality(np.ones((1, 3), "f4"), 1.0), sets.Box(0, 1)]
_TOKENS = np.array([1, 2, 3])
_MODULES = [
    _module(
        "layers.ProjectionLayer:weights",
        lambda: layers.ProjectionLayer(_CONSTRAINTS),
        POINT,
    ),
    _module(
        "layers.QPLayer:weights",
        lambda: layers.QPLayer(np.eye(3, dtype="f4"), lb=0.0),
        -ROWS[1],
    ),
    _module(
        "layers.FeatureProjector", lambda: layers.FeatureProjector(3, 2, key=KEY), POINT
    ),
    _module(
        "rotations.RotationHead", lambda: rotations.RotationHead(3, key=KEY), POINT
    ),
    _module(
        "manifolds.WeightNormFactor", lambda: manifolds.WeightNormFactor(3, 2, key=KEY)
    ),
    _module(
        "objectives.GaussianMixtureScore",
        lambda: objectives.GaussianMixtureScore(ROWS),
        POINT,
    ),
    _module(
        "objectives.NormalizerNetwork",
        lambda: objectives.NormalizerNetwork(ROWS[:4], ROWS[4:8]),
        POINT,
        ROWS[1],
        1.0,
    ),
    _module(
        "editing.PivotEncoder",
        lambda: editing.PivotEncoder(_linear(), 2, 3, key=KEY),
        POINT,
        ROWS[1],
    ),
    _module(
        "rl.GuidedPolicy",
        lambda: rl.GuidedPolicy(2, 3, 2, recurrent=True, width=3, key=KEY),
        POINT,
    ),
    _module("pretrained.LanguageModel:gpt2", lambda: _language_model("gpt2"), _TOKENS),
    _module(
        "pretrained.LanguageModel:llama", lambda: _language_model("llama"), _TOKENS
    ),
    _module("pretrained.UNet", _small_unet, ROWS[:2, :2, None], 1),
    Thing("qp.DeepFlexQP", _policy, policy_steps),
    Thing(
        "qp.StochasticPolicy",
        lambda: qp.StochasticPolicy(_policy(), 0.1),
        lambda noisy: noisy.sample(key=KEY),
    ),
    Thing(
        "qp.FactoredQP",
        lambda: qp.factor_qp(ROWS.T @ ROWS, G=100 * ROWS[:2], A=ROWS[2:3]),
        lambda factored: qp.solve_qp(factored, 9 * POINT, h=-POINT[:2], b=[1.0]).x,
    ),
    # Version 1 wrote this from the same matrices in sparse form. Dense ones open it.
    Thing(
        "qp.FactoredQP:sparse",
        lambda: qp.factor_qp(np.eye(64, dtype="f4"), G=np.eye(2, 64, dtype="f4")),
        lambda factored: qp.solve_qp(factored, -np.ones(64, "f4"), h=[0.5, 2]).x,
    ),
    Thing(
        "transport.ClusterIndex",
        lambda: transport.cluster_index(ROWS, key=KEY),
        lambda index: transport.proxy_distance(index, np.arange(6), 6 + np.arange(6)),
    ),
    Thing(
        "conformal.ConformalRegressor",
        lambda: conformal.fit_conformal(
            ROWS, ROWS.sum(1), alpha=0.4, key=KEY, num_steps=5
        ),
        lambda fitted: fitted.interval(POINT),
    ),
]


def _anchor_model():
    scores = np.random.default_rng(0).integers(2, size=(40, 9))
    return search.sparse_eval(scores, 3, key=KEY, predictor="ridge")


def _cases(kind):
    cases = [case for module in registry() for case in module.CASES]
    return [x for x in cases if isinstance(x, kind) and not x.name.startswith("_")]


THINGS = [
    *map(_optimizer, _cases(Transformation)),
    *map(_stacked, layouts.OPTIMIZERS),
    *(_solver(case) for case in _cases(Solver) if "S7" not in case.exempt),
    *_SEARCHES,
    *_LOOPS,
    *_MODULES,
]
# Those with a file format of their own: the class, and a thing that it saves and loads.
FILES = {
    "policy.json": (qp.DeepFlexQP, Thing("qp.DeepFlexQP:file", _policy, policy_steps)),
    "anchor_model.npz": (
        search.AnchorModel,
        Thing("search.AnchorModel", _anchor_model, lambda model: model([1, 1, 0])),
    ),
}
