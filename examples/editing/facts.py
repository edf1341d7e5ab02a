"""Writes many facts into distilgpt2 (a download of 353 MB), by EAMET and by MEMIT.

Both get the same settings, and the same sweep of the steps, which trade locality for
efficacy. With --data it takes counterfact.json, as the authors of ROME publish it.
"""

import dataclasses
import itertools
import pathlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import _counterfact
import matplotlib.pyplot as plt

from jaxopt_suite import editing, pretrained

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

# Found on CounterFact's second thousand records, and reported on its first.
SETTINGS: dict[str, Any] = {
    "layers": [1, 2, 3],
    "covariance_weight": 100.0,
    "margin": 0.5,
    "prefixes": [],
    "keep_weight": 0,
}
STEPS = (3, 4, 6)


class Row(NamedTuple):
    efficacy: float
    prefixed: float
    paraphrase: float
    locality: float
    misalignment: float
    error: float


Table = dict[str, dict[float, Row]]


def experiment(
    name: str,
    facts: list[editing.Fact],
    keep: list[str],
    swept: str,
    values: Sequence[float],
    **changes: Any,
) -> Table:
    """Returns each method's rows over one setting. The middle one has all scores."""
    model = pretrained.load_language_model(name)
    tokenizer = pretrained.load_tokenizer(name)
    settings: dict[str, Any] = SETTINGS | changes | {"score": False, "progress": True}
    form: dict[str, Any] = {"add_start_token": settings.get("add_start_token")}
    covariances = editing.key_covariances(
        model, tokenizer, keep, settings["layers"], progress=True, **form
    )
    brief = [dataclasses.replace(fact, paraphrases=()) for fact in facts]
    print(f"{swept:>24}" + "".join(f"{x:>13}" for x in Row._fields))
    table: Table = {"eamet": {}, "memit": {}}
    for value, method in itertools.product(values, table):
        options: dict[str, Any] = settings | {"method": method, swept: value}
        found = editing.edit_facts(model, tokenizer, facts, covariances, **options)
        models = found.model, model, tokenizer
        if value == values[len(values) // 2]:
            scores = editing.score_facts(*models, facts, **form)
        else:
            scores = editing.score_facts(*models, brief, prefix=None, **form)
        row = Row(*scores[:4], found.misalignment, found.residual_error)
        cells = "".join(f"{x:13.3f}" for x in row).replace("nan", "  -")
        print(f"{method:12}{value:12g}{cells}", flush=True)
        table[method][value] = row
    return table


def plot_trade_off(table: Table) -> None:
    figure, ax = plt.subplots(figsize=(5.5, 4), layout="constrained")
    for (method, rows), style in zip(table.items(), ("o-", "s--"), strict=True):
        points = [(row.locality, row.efficacy) for row in rows.values()]
        ax.plot(*zip(*points, strict=True), style, label=method.upper())
        for steps, point in zip(rows, points, strict=True):
            offset: dict[str, Any] = {"xytext": (4, 4), "textcoords": "offset points"}
            ax.annotate(f"{steps:g} steps", point, fontsize=8, **offset)
    ax.set(xlabel="locality", ylabel="efficacy", title="Stronger edits reach further")
    ax.margins(0.15)
    ax.grid(alpha=0.3)
    ax.legend()
    save_figure("facts", figure)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="default: facts about made-up places")
    parser.add_argument("--facts", type=int, default=96, help="the rest is kept")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder")
    parser.add_argument(
        "--start-token", action="store_true", help="default: with it and without"
    )
    options = parser.parse_args()
    facts, keep = _counterfact.load(options.data, options.facts)
    changes: dict[str, Any] = {"add_start_token": options.start_token or None}
    steps = STEPS
    if options.quick:
        facts, keep, steps = facts[:2], keep[:2], STEPS[-1:]
        changes["layers"] = [3]
    table = experiment(options.model, facts, keep, "max_steps", steps, **changes)
    plot_trade_off(table)


if __name__ == "__main__":
    main()
