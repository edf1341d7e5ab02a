"""A LoRA DPO step on SmolLM2-135M, beside transformers with peft.

Run it with `make bench-oracles`.

Both start from one adapter, in float32, and know the reference's scores. torch gets its
fastest settings: no checkpointing, and logits at the answers' tokens alone. It reads a
prompt once for each answer and pads to the batch's longest row, as TRL does.
"""

import importlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax

from benchmarks.harness import Figure, compare
from jaxopt_suite import pretrained, rl
from jaxopt_suite.rl import _dpo_trainer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS, RANK, RATE, BETA = 8, 8, 1e-4, 0.1
# The least and the most tokens in a prompt, and in an answer.
LENGTHS = {"64 tokens each": (64, 64), "16 to 96 tokens each": (16, 96)}
MISS = "matrix products are most of a step, and run at the same rate in both"
OPTIMIZER = optax.adam(RATE)


def random_pairs(least: int, most: int) -> rl.TokenPairs:
    rng = np.random.default_rng(0)
    starts = rng.integers(least, most + 1, (PAIRS, 1, 1))
    ends = starts + rng.integers(least, most + 1, (PAIRS, 2, 1))
    columns = np.arange(ends.max())
    tokens = rng.integers(1000, size=(PAIRS, 2, len(columns)))
    tokens = np.where(columns < starts, tokens[:, :1], tokens)
    return rl.TokenPairs(tokens, columns < ends, (starts <= columns) & (columns < ends))


def torch_step(model: Any, pairs: rl.TokenPairs, reference: Any) -> Callable[[], float]:
    torch, peft, transformers = map(
        importlib.import_module, ("torch", "peft", "transformers")
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        pretrained.save_lora(model, folder)
        tuned = peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
    optimizer = torch.optim.Adam(
        [x for x in tuned.parameters() if x.requires_grad], RATE, fused=True
    )
    tokens, scored = (torch.tensor(np.vstack(x)) for x in (pairs[0], pairs[2]))
    scored, reference = scored[:, 1:], torch.tensor(reference)

    def step() -> float:
        # Padding is on the right, so the causal kernel needs no mask.
        hidden = base.model(tokens[:, :-1], use_cache=False).last_hidden_state
        losses = torch.nn.functional.cross_entropy(
            base.lm_head(hidden[scored]), tokens[:, 1:][scored], reduction="none"
        )
        logp = torch.zeros(scored.shape).masked_scatter(scored, -losses).sum(-1)
        chosen, rejected = (logp.view(-1, 2) - reference).T
        loss = -torch.nn.functional.logsigmoid(BETA * (chosen - rejected)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def contenders(model: Any, pairs: rl.TokenPairs) -> dict[str, Callable[[], float]]:
    # Any numbers serve as the reference's scores. These keep the margins moderate.
    reference = -9 * pairs.answer_mask.sum(-1).astype(np.float32)

    def ours() -> float:
        with mock.patch.object(_dpo_trainer, "_reference_log_probs") as known:
            known.return_value = reference
            found = rl.train_dpo(
                model, pairs, OPTIMIZER, key=jax.random.key(0), beta=BETA
            )
        return float(jax.block_until_ready(found)[1]["loss"][0])

    return {"train_dpo": ours, "torch with peft": torch_step(model, pairs, reference)}


def run() -> Iterator[Figure]:
    if not importlib.util.find_spec("peft"):
        print("\nSkipped: the DPO step needs torch. Run `make bench-oracles`.")
        return
    model = pretrained.load_language_model(NAME)
    model = pretrained.add_lora(model, RANK, key=jax.random.key(0))
    for label, lengths in LENGTHS.items():
        ours, theirs = compare(
            f"A DPO step on {PAIRS} pairs, with a prompt and answers of {label}",
            contenders(model, random_pairs(*lengths)),
            check_fn=lambda x: np.testing.assert_allclose(*x.values(), rtol=1e-3),
            rounds=3,
        ).values()
        yield Figure(
            f"rl: DPO step, {label}, torch over ours",
            theirs / ours,
            1.5,
            known_miss=MISS,
        )
