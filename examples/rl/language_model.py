"""Tunes distilgpt2 (a download of 353 MB) with LoRA: by Uni-DPO, ActiveDPO and DAR.

Each stands beside its baselines, with the same optimizer and rate, on held-out prompts.
--data takes JSON Lines of prompt, chosen and rejected. They may also have score_chosen,
score_rejected, and "split": "test" to hold a line out.
"""

import pathlib
import sys
from typing import Any

import _dialogue
import _online
import matplotlib.pyplot as plt
import numpy as np
import optax
from _top_block import BATCH, Task, fit, log_prob, log_probs_of, prepare, take
from jax import Array, random

from jaxopt_suite import io, rl

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

RATE = 1e-3
RUNS = "uni_dpo", "active_dpo", "dar"


def accuracy(rewards: np.ndarray) -> float:
    """Returns the share of pairs whose chosen answer has the higher reward."""
    return float(np.mean(np.sign(rewards[:, 0] - rewards[:, 1]) + 1) / 2)


def uni_dpo(task: Task) -> dict[str, dict[str, Any]]:
    """Trains one epoch with each loss. Accuracy is by the loss's implicit reward."""
    reference = log_probs_of(task, task.factors, np.arange(len(task.prompts)))
    good = 0.0 if task.scores is None else float(np.median(task.scores[task.train, 0]))

    def dpo(logp: Array, lengths: Array, data: Any) -> Array:
        return rl.dpo_loss(*logp.T, *data[0].T)

    def simpo(logp: Array, lengths: Array, data: Any) -> Array:
        return rl.simpo_loss(*(logp / lengths).T)

    def uni(logp: Array, lengths: Array, data: Any) -> Array:
        scores = () if data[1] is None else data[1].T
        means = *(logp / lengths).T, *(data[0] / lengths).T
        return rl.uni_dpo_loss(*means, *scores, tau_good=good)[0]

    start, lengths = reference[task.test], task.answers.mask[task.test].sum(-1)

    def figures(logp: np.ndarray, rewards: np.ndarray) -> dict[str, Any]:
        return {"accuracy": accuracy(rewards), "nll": -(logp / lengths)[:, 0].mean()}

    results = {"start": figures(start, start / lengths)}
    for name, loss_fn in {"Uni-DPO": uni, "DPO": dpo, "SimPO": simpo}.items():
        factors, losses = fit(task, loss_fn, (reference, task.scores), RATE, name)
        logp = log_probs_of(task, factors, task.test)
        rewards = logp if name == "SimPO" else logp - start
        rewards = rewards if name == "DPO" else rewards / lengths
        results[name] = figures(logp, rewards) | {"history": losses}
    return results


def active_dpo(
    task: Task, num_rounds: int, batch_size: int, pool_size: int
) -> dict[str, dict[str, Any]]:
    """Labels a few pairs of a pool, whose answers stand in a random order."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(task.train)[:pool_size]
    side = rng.integers(2, size=len(rows))
    pool = take(task.answers, (rows, side)), take(task.answers, (rows, 1 - side))
    start, results = log_probs_of(task, task.factors, task.test), {}
    optimizer = optax.adam(RATE)
    for name, method in {"ActiveDPO": "gradient", "random": "random"}.items():
        _, rounds = rl.train_active_dpo(
            log_prob,
            task.factors,
            pool,
            lambda indices, first, second: side[indices] == 0,
            optimizer,
            key=random.key(0),
            num_rounds=num_rounds,
            batch_size=min(batch_size, max(len(rows) // num_rounds, 1)),
            method=method,
            num_epochs=2,
            chunk_size=BATCH,
            evaluate_fn=lambda x: accuracy(log_probs_of(task, x, task.test) - start),
            args=(task.frozen,),
            progress=True,
        )
        history = [x["evaluation"] for x in rounds]
        labels = sum(len(x["indices"]) for x in rounds)
        results[name] = {"accuracy": history[-1], "labels": labels, "history": history}
    return results


def report(results: dict[str, dict[str, dict[str, Any]]]) -> None:
    labels = {
        "uni_dpo": ("Preference losses", "step", "training loss"),
        "active_dpo": ("Choosing what to label", "round", "held-out accuracy"),
        "dar": ("Online training", "step", "training reward"),
    }
    size = 4 * len(results), 3.5
    figure, axes = plt.subplots(
        1, len(results), figsize=size, layout="constrained", squeeze=False
    )
    for ax, (run, table) in zip(axes[0], results.items(), strict=True):
        print(f"\n{run}, held out")
        for name, row in table.items():
            cells = (f"{k} {x:.3g}" for k, x in row.items() if k != "history")
            print(f"  {name:10}", *(f"{cell:16}" for cell in cells))
            if "history" in row:
                steps = 1 + np.arange(len(row["history"]))
                ax.plot(steps, row["history"], ".-", label=name)
        title, xlabel, ylabel = labels[run]
        ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
        ax.locator_params("x", integer=True, min_n_ticks=1)
        ax.legend()
    save_figure("language_model", figure)


def experiment(task: Task, run: str, model: str, quick: bool = False) -> dict[str, Any]:
    if run == "uni_dpo":
        return uni_dpo(task)
    if run == "active_dpo":
        return active_dpo(task, *((1, 8, 8) if quick else (3, 24, 192)))
    return _online.run(task, model, *((1, 1, (1, 2)) if quick else (20, 8, (4, 4))))


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="default: made-up pairs about restaurants")
    parser.add_argument(
        "--runs", nargs="+", choices=RUNS, help="default: all, or uni_dpo with --quick"
    )
    parser.add_argument("--max-tokens", type=int, help="skips longer pairs; default 40")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder")
    options = parser.parse_args()
    quick = options.quick
    try:
        pairs = _dialogue.made_up(400)
        pairs = io.read_preferences(options.data) if options.data else pairs
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    if not all(isinstance(x, str) for x in pairs.prompt):
        raise SystemExit(f"{options.data} holds chats: run chat_model.py on those.")
    if quick:
        pairs = pairs._make(x if x is None else x[:16] for x in pairs)
    max_tokens = options.max_tokens or (24 if quick and not options.data else 40)
    task = prepare(options.model, pairs, max_tokens)
    runs = options.runs or (RUNS[:1] if quick else RUNS)
    report({run: experiment(task, run, options.model, quick) for run in runs})


if __name__ == "__main__":
    main()
