"""Rows hold efficacy, prefixed, paraphrase, locality, misalignment and error."""

import pytest

from tests.pretrained.hub import fetch
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


def run(count, weights, stride=1, **changes):
    path = data_path("counterfact/counterfact_2k.jsonl")
    facts, keep = load_example("editing/_counterfact").load(path, 1000)
    experiment = load_example("editing/facts").experiment
    table = fetch(
        lambda name: experiment(name, facts[:count], keep, weights, stride, **changes),
        "distilbert/distilgpt2",
    )
    print(table)
    return table


def test_96_facts_are_written_and_alignment_shows():
    table = run(96, (3000.0, 15000.0), radius=1.5, learning_rate=1.0)
    eamet, memit = table["eamet"], table["memit"]
    assert memit[0][0] >= 0.95
    assert eamet[0][0] >= 0.85
    assert eamet[0][4] <= memit[0][4] / 4
    assert eamet[1][5] < memit[1][5]


@pytest.mark.xfail(
    raises=AssertionError,
    reason="EAMET reached an efficacy of 0.51 and a locality of 0.49 at the one "
    "setting tried, where the update misses the residuals by 39%",
)
def test_1000_facts_keep_their_neighbours():
    table = run(1000, (2000.0, 6000.0), stride=4)
    assert any(x[0] >= 0.85 and x[3] >= 0.7 for rows in table.values() for x in rows)
