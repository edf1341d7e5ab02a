"""Tunes one system prompt for SmolLM2-135M-Instruct over three tasks, by SPRIG.

The score is the log-probability that the reply starts with the right label. A second
search then puts a prompt for each task on top. The figures are on held-out questions.
"""

import argparse
import pathlib
import shelve
import sys
from collections.abc import MutableMapping

import jax
import matplotlib.pyplot as plt
import numpy as np
from _tasks import TASKS, Examiner, questions
from tqdm import tqdm

from jaxopt_suite import search

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

LENGTH = 3


def run(options: argparse.Namespace, cache: MutableMapping) -> None:
    quick = options.quick
    budget, tasks = (2, ["animals"]) if quick else (options.evaluations, list(TASKS))
    train = {x: questions(x, slice(1 if quick else 2)) for x in tasks}
    test = {x: questions(x, slice(2, 3 if quick else 12)) for x in tasks}
    examine = Examiner(prefix_length=64, chunk=2 if quick else 4, marks=cache)
    # A small budget needs a small pool: three instructions of each category.
    pool = [x for group in search.prompt_components().values() for x in group[:6:2]]
    keys = jax.random.split(jax.random.key(options.seed), 1 + len(tasks))

    def score(system: str) -> float:
        return examine(system, "", [x for task in tasks for x in train[task]])[0]

    tuned = search.optimize_prompt(
        score,
        pool,
        max_evaluations=budget,
        max_length=LENGTH,
        key=keys[0],
        progress=True,
    )
    rng, drawn = np.random.default_rng(options.seed), {"": tuned.scores[""]}
    with tqdm(total=budget, initial=1, desc="random search") as bar:
        while len(drawn) < budget:
            text = " ".join(rng.choice(pool, rng.integers(LENGTH) + 1))
            if text not in drawn:
                drawn[text] = score(text)
                bar.update()
    on_top = {
        task: search.optimize_prompt(
            lambda text, task=task: examine(tuned.prompt, text, train[task])[0],
            pool,
            max_evaluations=max(budget // 3, 2),
            max_length=LENGTH,
            key=key,
            progress=True,
        ).prompt
        for task, key in zip(tasks, keys[1:], strict=True)
    }

    prompts = {
        "empty": ("", {}),
        "random search": (max(drawn, key=drawn.__getitem__), {}),
        "SPRIG": (tuned.prompt, {}),
        "SPRIG and task prompts": (tuned.prompt, on_top),
    }
    print(f"{'held out':24}{'log-prob':>9}{'accuracy':>9}")
    for name, (system, extra) in prompts.items():
        marks = np.mean([examine(system, extra.get(x, ""), test[x]) for x in tasks], 0)
        print(f"{name:24}{marks[0]:9.3f}{marks[1]:9.3f}  {extra or system!r}")

    figure, axes = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
    for name, scores in ("SPRIG", tuned.scores), ("random search", drawn):
        values, count = list(scores.values()), np.arange(len(scores)) + 1
        (line,) = axes.step(
            count, np.maximum.accumulate(values), where="post", label=name
        )
        axes.plot(count, values, ".", color=line.get_color(), alpha=0.4)
    axes.set(xlabel="prompts scored", ylabel="log-probability on training questions")
    axes.locator_params("x", integer=True)
    axes.legend(title="best so far")
    save_figure("system_prompt", figure)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--evaluations", type=int, default=32, help="for each search")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", help="a file that keeps the marks between runs")
    options = parser.parse_args()
    with shelve.open(options.cache) if options.cache else shelve.Shelf({}) as cache:
        run(options, cache)


if __name__ == "__main__":
    main()
