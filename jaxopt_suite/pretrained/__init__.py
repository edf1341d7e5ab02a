"""Equinox ports of public models. Loading one needs the `pretrained` extra."""

from jaxopt_suite.pretrained._language_model import LanguageModel
from jaxopt_suite.pretrained._language_weights import (
    load_language_model,
    random_language_model,
)
from jaxopt_suite.pretrained._lora import add_lora, merge_lora, split_lora
from jaxopt_suite.pretrained._pairs import encode_pairs
from jaxopt_suite.pretrained._peft import load_lora, save_lora
from jaxopt_suite.pretrained._sampling import Completion, generate, log_probs
from jaxopt_suite.pretrained._saving import save_language_model
from jaxopt_suite.pretrained._tokenizer import Tokenizer, load_tokenizer
from jaxopt_suite.pretrained._unet import UNet, load_unet

__all__ = [
    "Completion",
    "LanguageModel",
    "Tokenizer",
    "UNet",
    "add_lora",
    "encode_pairs",
    "generate",
    "load_language_model",
    "load_lora",
    "load_tokenizer",
    "load_unet",
    "log_probs",
    "merge_lora",
    "random_language_model",
    "save_language_model",
    "save_lora",
    "split_lora",
]
