import numpy as np
import optax
import pytest

from tests.pretrained.hub import fetch
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


def run(count, *sweep, **changes):
    path = data_path("counterfact/counterfact_2k.jsonl")
    facts, keep = load_example("editing/_counterfact").load(path, 1000)
    changes["add_start_token"] = True
    experiment = load_example("editing/facts").experiment
    return fetch(
        lambda name: experiment(name, facts[:count], keep, *sweep, **changes),
        "distilbert/distilgpt2",
    )


def test_96_facts_are_written_and_alignment_shows():
    plain = {"optimizer": optax.adam(0.5), "margin": np.inf, "num_corrections": 0}
    weights = 3000.0, 15000.0
    table = run(96, "covariance_weight", weights, layers=[1, 2], max_steps=20, **plain)
    eamet, memit = table["eamet"], table["memit"]
    assert memit[3000].efficacy >= 0.95
    assert eamet[3000].efficacy >= 0.85
    assert eamet[3000].misalignment <= memit[3000].misalignment / 4
    assert eamet[15000].error < memit[15000].error


@pytest.fixture(scope="module")
def thousand():
    example = load_example("editing/facts")
    table = run(1000, "max_steps", example.STEPS)
    example.plot_trade_off(table)
    return table


COSTS_LOCALITY = pytest.mark.xfail(
    raises=AssertionError,
    reason="at equal efficacy the alignment terms cost locality: EAMET keeps "
    "0.689 at an efficacy of 0.917, and 0.733 only at 0.623",
)


@pytest.mark.parametrize(
    "method", [pytest.param("eamet", marks=COSTS_LOCALITY), "memit"]
)
def test_1000_facts_keep_their_neighbors(thousand, method):
    rows = thousand[method].values()
    assert any(row.efficacy >= 0.85 and row.locality >= 0.7 for row in rows)
