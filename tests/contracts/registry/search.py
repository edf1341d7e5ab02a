"""A search's case is one round of it, through `maximize`."""

import jax.numpy as jnp
import numpy as np

from jaxopt_suite import search
from tests.contracts.cases import Function, Solver

PROPOSAL = "runs in GenBO's case, or is held to enumeration in tests/search"
EXEMPT = {
    "plot.archive": "draws on the host",
    "plot.behaviors": "draws on the host",
    "search.Archive": "the result of AutoQD's case",
    "search.AutoregressiveCategorical": PROPOSAL,
    "search.CMAMAE": "runs inside AutoQD's case",
    "search.GaussianMixture": PROPOSAL,
    "search.MeanFieldCategorical": PROPOSAL,
    "search.PromptResult": "the result of optimize_prompt",
    "search.SearchSolution": "the result of each search's case",
    "search.Searcher": "an abstract class",
    "search.maximize": "runs each search's case",
    "search.optimize_prompt": "calls a Python function of a text, on the host",
    "search.prompt_components": "a list of texts",
}


def data(rng):
    key = rng.integers(2**32, size=2, dtype=np.uint32)
    return {"table": rng.uniform(1, 9, 3), "key": key}


def dtype_of(table):
    return table.dtype if jnp.issubdtype(table.dtype, jnp.floating) else np.float32


def look_up(x, table):
    return table[x].sum() + table[-1]


def rollout(x, table):
    return table[-1] * (1 - (x**2).sum()), x[:, None]


def one_round(f, searcher, table, key):
    table = table.astype(dtype_of(table))
    return search.maximize(f, searcher, num_steps=1, key=key, args=(table,))


def genbo(table, key, **settings):
    proposal = search.MeanFieldCategorical(2, 3, dtype=dtype_of(table))
    searcher = search.GenBO(proposal, max_evaluations=4, batch_size=4, **settings)
    return one_round(look_up, searcher, table, key)


def sprig(table, key, **settings):
    sizes = {
        "max_evaluations": 4,
        "batch_size": 4,
        "population_size": 4,
        "max_length": 2,
    }
    searcher = search.Sprig(3, dtype=dtype_of(table), **sizes | settings)
    return one_round(look_up, searcher, table, key)


def autoqd(table, key, **settings):
    sizes = {"cells": 2, "num_features": 3, "num_emitters": 1, "emitter_size": 4}
    searcher = search.AutoQD(
        np.zeros(2, dtype_of(table)), step_dim=1, **sizes | settings
    )
    return one_round(rollout, searcher, table, key)


def fit_prior(examples, **settings):
    proposal = search.MeanFieldCategorical(
        2, 3, dtype=dtype_of(settings["regularization"])
    )
    return search.fit_prior(proposal, examples, **settings)


def case(name, fn, good, bad, wrong):
    no_derivative = "a black-box search has no derivative"
    return Solver(
        name=f"search.{name}",
        fn=fn,
        data=lambda rng: data(rng) | good,
        integers=("table",),
        wrong=wrong,
        loss=lambda found: found.value,
        wrt=(),
        sensitive=("table",),
        rescaled=lambda data, factor: data | {"table": factor * data["table"]},
        tolerances=(),
        settings=bad,
        exempt=dict.fromkeys(("E6", "S4", "S6"), no_derivative)
        | {
            "S1": "a black-box search has no optimality test",
            "S3": "a score that is not finite is a failed trial, and it goes on",
            "S7": "with no optimality test, a warm start takes its whole budget too",
            "S8": "it promises no optimum to map back to other units",
        },
    )


CASES = [
    case(
        "GenBO",
        genbo,
        {"beta": 1.0},
        {"beta": 0.0},
        {"loss": "kl", "beta": 0.0, "prior": 1},
    ),
    case(
        "Sprig",
        sprig,
        {"learning_rate": 0.01},
        {"learning_rate": 0.0},
        {"method": "dfs", "merges": [[0, 1, 7]], "max_length": 0},
    ),
    case(
        "AutoQD",
        autoqd,
        {"spread": 1.0, "learning_rate": 0.1},
        {"spread": 0.0, "learning_rate": 2.0},
        {"cells": (2, 2, 2), "spread": 0.0, "step_size": -1.0},
    ),
    Function(
        name="search.fit_prior",
        fn=fit_prior,
        data=lambda rng: {
            "examples": rng.integers(3, size=(5, 2)),
            "regularization": np.array(rng.uniform(1, 2)),
        },
        static={"num_steps": 3},
        integers=("regularization",),
        wrong={"examples": np.ones((5, 3), int), "num_steps": -1},
        sensitive=(),  # a fit that is not finite leaves the proposal as it was
        loss=np.sum,
        wrt=(),
        exempt={"E6": "the examples are discrete, and have no weights"},
    ),
]
