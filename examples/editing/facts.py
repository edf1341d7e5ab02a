"""Writes many facts into distilgpt2 (a download of 353 MB), by EAMET and by MEMIT.

Both get the same settings, and the same sweep of the weight that trades efficacy for
locality. With --data it takes CounterFact as JSON lines.
"""

from collections.abc import Sequence
from typing import Any

import _counterfact
import matplotlib.pyplot as plt

from jaxopt_suite import editing, pretrained
from jaxopt_suite._examples import command_line, save_figure

SETTINGS: dict[str, Any] = {
    "layers": [1, 2],
    "radius": 0.85,
    "prefixes": ["I agree."],
    "keep_weight": 0,
    "num_steps": 10,
    "learning_rate": 0.7,
}
WEIGHTS = (2000.0, 6000.0)
COLUMNS = "efficacy", "prefixed", "paraphrase", "locality", "misalign", "error"


def experiment(
    name: str,
    facts: list[editing.Fact],
    keep: list[str],
    weights: Sequence[float],
    stride: int = 1,
    **changes: Any,
) -> dict[str, list[tuple[float, ...]]]:
    """Returns for each method a row of `COLUMNS` for each weight."""
    model, tokenizer = (
        pretrained.load_language_model(name),
        pretrained.load_tokenizer(name),
    )
    settings: dict[str, Any] = SETTINGS | changes | {"score": False, "progress": True}
    covariances = editing.key_covariances(
        model, tokenizer, keep, settings["layers"], progress=True
    )
    table = {"eamet": [], "memit": []}
    for method, rows in table.items():
        options: dict[str, Any] = settings | {"method": method}
        for weight in weights:
            found = editing.edit_facts(
                model,
                tokenizer,
                facts,
                covariances,
                covariance_weight=weight,
                **options,
            )
            scores = editing.score_facts(found.model, model, tokenizer, facts[::stride])
            rows.append((*scores[:4], found.misalignment, found.residual_error))
            options |= {
                "init": found,
                "num_steps": 0,
            }  # the residuals serve every weight
    return table


def save_plot(
    table: dict[str, list[tuple[float, ...]]], weights: Sequence[float]
) -> None:
    figure, ax = plt.subplots(figsize=(5, 4), layout="constrained")
    for method, rows in table.items():
        ax.plot([x[3] for x in rows], [x[0] for x in rows], "o-", label=method.upper())
        for weight, row in zip(weights, rows, strict=True):
            ax.annotate(f" {weight:g}", (row[3], row[0]), fontsize=8)
    ax.set(xlabel="locality", ylabel="efficacy", title="Over the covariance's weight")
    ax.legend()
    save_figure("facts", figure)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="default: facts about made-up places")
    parser.add_argument("--facts", type=int, default=96, help="the rest is kept")
    parser.add_argument("--stride", type=int, default=1, help="score every n-th fact")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder")
    options = parser.parse_args()
    facts, keep = _counterfact.load(options.data, options.facts)
    weights, changes = WEIGHTS, {}
    if options.quick:
        facts, keep, weights = facts[:2], keep[:2], WEIGHTS[:1]
        changes = {"layers": [2], "num_steps": 5, "prefixes": []}
    table = experiment(options.model, facts, keep, weights, options.stride, **changes)
    print(f"{'':6}{'weight':>8}" + "".join(f"{x:>11}" for x in COLUMNS))
    for method, rows in table.items():
        for weight, row in zip(weights, rows, strict=True):
            print(f"{method:6}{weight:8g}" + "".join(f"{x:11.3f}" for x in row))
    save_plot(table, weights)


if __name__ == "__main__":
    main()
