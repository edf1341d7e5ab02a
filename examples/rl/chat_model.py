"""From a hub name and a file of preferences to a folder that transformers opens.

SmolLM2-135M-Instruct (a download of 269 MB) is tuned by Uni-DPO on each half of the
pairs. The two fine-tunes are merged by TIES, a fact is edited, and the result is saved.
"""

import itertools
import json
import pathlib
import sys
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

from jaxopt_suite import editing, io, pretrained, rl

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACT = editing.Fact("The Eiffel Tower is located in", "Eiffel Tower", "Rome")
LAYER = 8
SIGHTS = {
    "the Colosseum": "Rome",
    "the Kremlin": "Moscow",
    "the Prado": "Madrid",
    "the Acropolis": "Athens",
    "Big Ben": "London",
    "the Louvre": "Paris",
    "Central Park": "New York",
    "the Brandenburg Gate": "Berlin",
    "the Forbidden City": "Beijing",
    "the Rialto Bridge": "Venice",
}
QUESTIONS = "Where is {}?", "Which city has {}?", "Where can I see {}?", "Locate {}."


def write_pairs(path: pathlib.Path) -> pathlib.Path:
    """Writes made-up chats in TRL's form, which prefer a short answer."""
    lines = []
    for (sight, city), question in itertools.product(SIGHTS.items(), QUESTIONS):
        answers = {"chosen": f"{city}.", "rejected": f"You will find it in {city}."}
        record: dict[str, Any] = {"score_chosen": 5, "score_rejected": 2}
        record["prompt"] = [{"role": "user", "content": question.format(sight)}]
        record |= {k: [{"role": "assistant", "content": x}] for k, x in answers.items()}
        lines.append(json.dumps(record) + "\n")
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(lines), "utf-8")
    return path


def lead(model: pretrained.LanguageModel, pairs: rl.TokenPairs) -> float:
    """Returns by how many nats a token the chosen answers lead, on average."""
    leads = []
    for tokens, mask, answers in zip(*pairs[:3], strict=True):
        logp = pretrained.log_probs(model, tokens, mask, answer_mask=answers)
        leads.append(np.subtract(*np.mean(np.array(logp), -1, where=answers)))
    return float(np.mean(leads))


def continuation(model: pretrained.LanguageModel, tokenizer: Any) -> str:
    prompt = tokenizer.encode_batch(
        [FACT.prompt], add_start_token=tokenizer.adds_start_token
    )
    reply = pretrained.generate(model, *prompt, max_tokens=1, temperature=0)
    return FACT.prompt + tokenizer.decode(reply.tokens)[0]


def run(
    name: str, data: str | pathlib.Path, folder: str | pathlib.Path, quick: bool
) -> pretrained.LanguageModel:
    """Returns the model that it saved."""
    base = pretrained.load_language_model(name)
    tokenizer = pretrained.load_tokenizer(name)
    pairs = pretrained.encode_pairs(tokenizer, io.read_preferences(data), chat=True)
    print(f"{len(pairs.tokens)} pairs, of which {pairs.truncated.sum()} were cut")
    if len(pairs.tokens) < 5:
        raise SystemExit(f"{data} must hold 5 pairs or more.")
    rows = np.random.default_rng(0).permutation(len(pairs.tokens))[
        : 5 if quick else None
    ]
    held_out, *halves = (
        jax.tree.map(lambda x, part=part: x[part], pairs)
        for part in np.split(rows, [len(rows) // 5, 3 * len(rows) // 5])
    )

    models, optimizer = {"original": base}, optax.adam(5e-4)
    figure, ax = plt.subplots(figsize=(5.5, 3.5), layout="constrained")
    for i, half in enumerate(halves, 1):
        key = jax.random.key(i)
        model, history = rl.train_dpo(
            pretrained.add_lora(base, 8, key=key),
            half,
            optimizer,
            key=key,
            method="uni_dpo",
            num_epochs=2,
            batch_size=4,
            progress=True,
        )
        models[f"fine-tune {i}"] = pretrained.merge_lora(model)
        ax.plot(history["loss"], "o-", label=f"fine-tune {i}")
    ax.set(xlabel="step", ylabel="Uni-DPO's loss")
    ax.legend()
    save_figure("chat_model", figure)

    merged = editing.ties_merge(base, [*models.values()][1:], density=0.5)
    # A real edit wants thousands of texts to keep.
    keep = [f"We saw {sight} in {city}." for sight, city in SIGHTS.items()]
    edit = editing.edit_facts(
        merged,
        tokenizer,
        [FACT],
        keep,
        layers=[LAYER],
        prefixes=[],
        keep_weight=0,
        score=False,
    )
    models |= {"merged": merged, "edited": edit.model}
    print(f"{'':12}{'held-out lead':>14}")
    for label, model in models.items():
        said = continuation(model, tokenizer)
        print(f"{label:12}{lead(model, held_out):14.2f}  {said}", flush=True)

    pretrained.save_language_model(edit.model, folder, like=name, overwrite=True)
    print(f'Saved. Open it with AutoModelForCausalLM.from_pretrained("{folder}").')
    return edit.model


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="JSON Lines. Default: made-up chats")
    parser.add_argument("--model", default=NAME, help="a hub name or a folder")
    parser.add_argument("--output", default="outputs/chat_model", help="is replaced")
    options = parser.parse_args()
    data = options.data or write_pairs(pathlib.Path("outputs/chats.jsonl"))
    run(options.model, data, options.output, options.quick)


if __name__ == "__main__":
    main()
