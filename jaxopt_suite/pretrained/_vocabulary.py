"""What transformers changes in a tokenizer.json, by the configs beside it."""

from typing import Any

from jaxopt_suite.pretrained._files import Files

_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


def set_word_starts(
    spec: dict[str, Any], files: Files, settings: dict[str, Any]
) -> None:
    """Lets a `LlamaTokenizer`'s config say where a text gets a leading space."""
    config = files.optional_settings("config.json")
    kind = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if (
        kind not in ("LlamaTokenizer", "LlamaTokenizerFast")
        or config.get("model_type") in ("mistral", "qwen2")  # their class is ignored
        or "ByteLevel" in str([spec.get("pre_tokenizer"), spec.get("decoder")])
    ):
        return
    scheme = "always" if settings.get("legacy") else "first"
    steps: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    spec["normalizer"] = None
    spec["decoder"] = {"type": "Sequence", "decoders": steps}
    spec["pre_tokenizer"] = {
        "type": "Metaspace",
        "replacement": "▁",
        "prepend_scheme": scheme,
        "split": False,
    }


def add_declared_tokens(
    spec: dict[str, Any], files: Files, settings: dict[str, Any], named: list[Any]
) -> None:
    """Adds the tokens that the configs list, and the `named` ones, such as the end."""
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, list):  # a unigram model's pieces and their scores
        vocabulary = {x: i for i, (x, _) in enumerate(vocabulary)}
    added = {x["content"]: x for x in spec.get("added_tokens") or ()}
    ids = vocabulary | {text: x["id"] for text, x in added.items()}

    def add(token: dict[str, Any], wanted: int | None = None) -> None:
        text = token["content"]
        found = ids.setdefault(text, len(ids))
        if wanted not in (None, found):
            raise ValueError(f"the configs give {text} the id {wanted}, not {found}.")
        token = {"normalized": not token.get("special")} | token
        flags = {x: bool(token.get(x)) for x in _FLAGS}
        added[text] = {"id": found, "content": text} | flags

    lists = "extra_special_tokens", "additional_special_tokens"
    for listed in (settings.get(x) or [] for x in lists):
        named = [*named, *(listed.values() if isinstance(listed, dict) else listed)]
    special = {}
    for token in named:
        token = token if isinstance(token, dict) else {"content": token}
        special.setdefault(token["content"], token | {"special": True})
    declared = settings.get("added_tokens_decoder")
    if declared is None:
        older = files.optional_settings("added_tokens.json").items()
        declared = {i: {"content": x} for x, i in older if x not in added}
    for i in sorted(declared, key=int):
        token = declared[i]
        add(token | {"special": True} if token["content"] in special else token, int(i))
    for text, token in special.items():
        if text not in added:
            add(token)
    spec["added_tokens"] = sorted(added.values(), key=lambda x: x["id"])
