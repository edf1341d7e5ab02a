import dataclasses
import functools

import jax
import numpy as np

from jaxopt_suite import pretrained
from tests.contracts.cases import Function

EXEMPT = {
    "pretrained.Completion": "a result type",
    "pretrained.LanguageModel": "joins through log_probs",
    "pretrained.Tokenizer": "runs on the host",
    "pretrained.UNet": "only a file makes one; the download tests run it",
    "pretrained.add_lora": "rearranges a model's leaves",
    "pretrained.encode_pairs": "runs on the host",
    "pretrained.load_language_model": "loads on the host",
    "pretrained.load_lora": "loads on the host",
    "pretrained.load_tokenizer": "loads on the host",
    "pretrained.load_unet": "loads on the host",
    "pretrained.merge_lora": "rearranges a model's leaves",
    "pretrained.random_language_model": "a maker of weights, with no data",
    "pretrained.save_language_model": "writes on the host",
    "pretrained.save_lora": "writes on the host",
    "pretrained.split_lora": "rearranges a model's leaves",
}


@functools.cache
def tiny():
    sizes = {"vocabulary_size": 5, "width": 2, "num_layers": 1, "num_heads": 1}
    key = np.zeros(2, np.uint32)
    return jax.device_get(pretrained.random_language_model(**sizes, key=key))


def text(rng):
    model = jax.tree.map(lambda x: rng.normal(size=x.shape), tiny())
    return {"model": model, "tokens": rng.integers(5, size=3), "mask": np.ones(3, bool)}


def padded(data):
    return data | {name: np.pad(data[name], (1, 0)) for name in ("tokens", "mask")}


SCORES = Function(
    name="pretrained.log_probs",
    fn=pretrained.log_probs,
    data=text,
    wrong={
        "model": "gpt2",
        "tokens": np.ones(3),
        "mask": np.ones(2),
        "last": 4,
        "answer_mask": np.ones(2),
    },
    loss=lambda result: result.sum(),
    wrt=("model",),
    padded=padded,
    tolerance=1e-4,
)
CASES = [
    SCORES,
    dataclasses.replace(
        SCORES,
        name="pretrained.generate",
        fn=pretrained.generate,
        static={"max_tokens": 2, "temperature": 0},
        wrong={
            "max_tokens": 0,
            "top_k": 0,
            "top_p": 0.0,
            "temperature": -1.0,
            "stop_token": ".",
        },
        wrt=(),
        exempt={"E6": "a choice of tokens has no derivative"},
    ),
]
