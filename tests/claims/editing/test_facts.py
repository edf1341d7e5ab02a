import optax
import pytest

from tests.pretrained.hub import fetch
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


def run(count, weights, **changes):
    path = data_path("counterfact/counterfact_2k.jsonl")
    facts, keep = load_example("editing/_counterfact").load(path, 1000)
    example = load_example("editing/facts")
    table = fetch(
        lambda name: example.experiment(name, facts[:count], keep, weights, **changes),
        "distilbert/distilgpt2",
    )
    example.report(table, weights)
    return table["eamet"], table["memit"]


def test_96_facts_are_written_and_alignment_shows():
    eamet, memit = run(
        96,
        (3000.0, 15000.0),
        layers=[1, 2],
        optimizer=optax.adam(0.5),
        max_steps=20,
        target_probability=1.0,
    )
    assert memit[0].efficacy >= 0.95
    assert eamet[0].efficacy >= 0.85
    assert eamet[0].misalignment <= memit[0].misalignment / 4
    assert eamet[1].error < memit[1].error


def test_1000_facts_keep_their_neighbors():
    for rows in run(1000, load_example("editing/facts").WEIGHTS):
        assert any(row.efficacy >= 0.85 and row.locality >= 0.7 for row in rows)
