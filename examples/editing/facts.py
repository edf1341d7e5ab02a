"""Writes many facts into distilgpt2 (a download of 353 MB), by EAMET and by MEMIT.

Both get the same settings, and the same sweep of the weight that trades efficacy for
locality. With --data it takes CounterFact as JSON lines.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import _counterfact
import matplotlib.pyplot as plt

from jaxopt_suite import editing, pretrained
from jaxopt_suite._examples import command_line, save_figure

SETTINGS: dict[str, Any] = {
    "layers": [2, 3],
    "prefixes": [],
    "keep_weight": 0,
    "max_steps": 18,
}
WEIGHTS = (30.0, 200.0, 1000.0, 5000.0)


class Row(NamedTuple):
    efficacy: float
    prefixed: float
    paraphrase: float
    locality: float
    misalignment: float
    error: float


def experiment(
    name: str,
    facts: list[editing.Fact],
    keep: list[str],
    weights: Sequence[float],
    **changes: Any,
) -> dict[str, list[Row]]:
    """Returns for each method a row for each weight. The first has all the scores."""
    model = pretrained.load_language_model(name)
    tokenizer = pretrained.load_tokenizer(name)
    settings = SETTINGS | changes | {"score": False, "progress": True}
    covariances = editing.key_covariances(
        model, tokenizer, keep, settings["layers"], progress=True
    )
    brief = [dataclasses.replace(fact, paraphrases=()) for fact in facts]
    table: dict[str, list[Row]] = {"eamet": [], "memit": []}
    for method, rows in table.items():
        options: dict[str, Any] = settings | {"method": method}
        for weight in weights:
            options["covariance_weight"] = weight
            found = editing.edit_facts(model, tokenizer, facts, covariances, **options)
            models = found.model, model, tokenizer
            if rows:
                scores = editing.score_facts(*models, brief, prefix=None)
            else:
                scores = editing.score_facts(*models, facts)
            rows.append(Row(*scores[:4], found.misalignment, found.residual_error))
            options |= {"init": found, "max_steps": 0}  # they serve every weight
    return table


def plot_trade_off(table: dict[str, list[Row]], weights: Sequence[float]) -> None:
    figure, ax = plt.subplots(figsize=(5.5, 4), layout="constrained")
    for (method, rows), style in zip(table.items(), ("o-", "s--"), strict=True):
        points = [(row.locality, row.efficacy) for row in rows]
        ax.plot(*zip(*points, strict=True), style, label=method.upper())
        for weight, point in zip(weights, points, strict=True):
            offset = {"xytext": (4, 4), "textcoords": "offset points"}
            ax.annotate(f"{weight:g}", point, fontsize=8, **offset)
    ax.set(xlabel="locality", ylabel="efficacy", title="Over covariance_weight")
    ax.margins(0.1)
    ax.grid(alpha=0.3)
    ax.legend()
    save_figure("facts", figure)


def report(table: dict[str, list[Row]], weights: Sequence[float]) -> None:
    print(f"{'':6}{'weight':>8}" + "".join(f"{x:>13}" for x in Row._fields))
    for method, rows in table.items():
        for weight, row in zip(weights, rows, strict=True):
            cells = "".join(f"{x:13.3f}" for x in row).replace("nan", "  -")
            print(f"{method:6}{weight:8g}{cells}")
    plot_trade_off(table, weights)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="default: facts about made-up places")
    parser.add_argument("--facts", type=int, default=96, help="the rest is kept")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder")
    options = parser.parse_args()
    facts, keep = _counterfact.load(options.data, options.facts)
    weights, changes = WEIGHTS, {}
    if options.quick:
        facts, keep, weights = facts[:2], keep[:2], WEIGHTS[:1]
        changes = {"layers": [3], "max_steps": 8}
    report(experiment(options.model, facts, keep, weights, **changes), weights)


if __name__ == "__main__":
    main()
