"""Text to padded tokens and back, and the model's chat format."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, import_extra
from jaxopt_suite.pretrained._chat import compiled_template, read_template
from jaxopt_suite.pretrained._files import Files, Name
from jaxopt_suite.pretrained._vocabulary import add_declared_tokens, set_word_starts

# All that belongs to a model but its weights. Some are read by transformers alone.
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
_ROLES = "bos", "eos", "unk", "sep", "pad", "cls", "mask"


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer, as `load_tokenizer` returns it. It runs on the host.

    Attributes:
        start_token: The token that begins a text, or None. It is added only on request.
        stop_token: The token that ends a text or a turn of a chat, or None.
        stop_tokens: That one first, and all others at which the publisher ends a reply.
            Pass them to `generate`.
        adds_start_token: Whether the model expects `start_token` before plain text, as
            Llama does and GPT-2 does not. transformers then adds it by default.
    """

    start_token: int | None
    stop_token: int | None
    stop_tokens: tuple[int, ...]
    adds_start_token: bool
    _compiled: Any = dataclasses.field(repr=False)
    _templates: dict[str, str] = dataclasses.field(repr=False, hash=False)
    _special: dict[str, str] = dataclasses.field(repr=False, hash=False)

    def encode(self, text: str) -> list[int]:
        """Returns a text's tokens. Special ones that it spells out are recognised."""
        checks.instance("text", text, str, "a string")
        return list(self._compiled.encode(text, add_special_tokens=False).ids)

    def encode_batch(
        self,
        texts: Sequence[str],
        *,
        length: int | None = None,
        side: str = "right",
        add_start_token: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns tokens padded with 0, shape (texts, length), and their mask.

        Args:
            texts: A list of strings.
            length: By default the longest text's. A fixed one saves compilations. A
                text that is longer is refused, not cut.
            side: Where the padding goes, "left" or "right".
            add_start_token: Whether to put `start_token` before each text that lacks
                it. `adds_start_token` says what the model expects.
        """
        if isinstance(texts, str):
            raise TypeError("texts must be a list of strings, got one string.")
        checks.choice("side", side, ("left", "right"))
        rows, first = [self.encode(text) for text in texts], self.start_token
        if checks.flag("add_start_token", add_start_token) and first is not None:
            rows = [row if row[:1] == [first] else [first, *row] for row in rows]
        longest = max(map(len, rows), default=0)
        length = longest if length is None else checks.count("length", length, longest)
        tokens = np.zeros((len(rows), length), np.int32)
        mask = np.zeros(tokens.shape, bool)
        for i, row in enumerate(rows):
            start = length - len(row) if side == "left" else 0
            tokens[i, start : start + len(row)] = row
            mask[i, start : start + len(row)] = True
        return tokens, mask

    def decode(self, tokens: Any, mask: ArrayLike | None = None) -> Any:
        """Returns the text of tokens [T], or a list for a batch. Drops special ones."""
        tokens = np.asarray(tokens)
        real = np.ones(tokens.shape, bool) if mask is None else np.asarray(mask, bool)
        if real.shape != tokens.shape:
            raise ValueError(f"mask must have shape {tokens.shape}, got {real.shape}.")
        if tokens.ndim > 1:
            return [self.decode(*row) for row in zip(tokens, real, strict=True)]
        tokens, size = tokens[real], self._compiled.get_vocab_size()
        if (unknown := tokens[(tokens < 0) | (tokens >= size)]).size:
            raise ValueError(f"tokens must be from 0 to {size - 1}, got {unknown[0]}.")
        return self._compiled.decode(tokens.tolist())

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        reply: bool = True,
        **variables: Any,
    ) -> str:
        """Returns a conversation as the text that the model was tuned on.

        The model's template is rendered in Jinja's sandbox.

        Args:
            messages: Dictionaries with a "role" ("system", "user" or "assistant") and a
                "content", or one string from the user.
            reply: Whether to open the assistant's turn at the end.
            **variables: For the template, such as `tools` or `enable_thinking`.
        """
        template = self._templates.get("default")
        if variables.get("tools") is not None:
            template = self._templates.get("tool_use", template)
        if template is None:
            raise ValueError(
                "This model has no chat template. Pass it plain text, or load an "
                "instruction-tuned one such as 'HuggingFaceTB/SmolLM2-135M-Instruct'."
            )
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        for message in messages:
            if not (isinstance(message, Mapping) and {"role", "content"} <= {*message}):
                raise ValueError(
                    f"Each of messages must have a role and a content, got {message!r}."
                )
        return compiled_template(template).render(
            self._special | {"tools": None, "documents": None} | variables,
            messages=messages,
            add_generation_prompt=checks.flag("reply", reply),
        )


def _settings(files: Files) -> dict[str, Any]:
    settings = files.optional_settings("tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | files.optional_settings("special_tokens_map.json")  # older layout


def _token_ids(files: Files, name: str) -> list[int]:
    """Returns the ids that the generation config lists, or else the model's."""
    for file in ("generation_config.json", "config.json"):
        given = files.optional_settings(file).get(name)
        ids: list[Any] = given if isinstance(given, list) else [given]
        if given is None:
            continue
        if not all(type(x) is int for x in ids):
            raise files.damaged(file, f"{name} must hold integers, got {given!r}.")
        return [x for x in ids if x >= 0]
    return []


def load_tokenizer(name: Name, *, revision: str | None = None) -> Tokenizer:
    """Loads a language model's tokenizer. It raises as `load_language_model` does.

    Args:
        name: A folder with tokenizer.json and its configs, or a name on the hub.
        revision: The hub's branch, tag or commit.

    Examples:
        >>> from jaxopt_suite import pretrained
        >>> name = "distilbert/distilgpt2"
        >>> pretrained.load_tokenizer(name).encode("The city")  # doctest: +SKIP
        [464, 1748]
    """
    files = Files(name, revision, TOKENIZER_FILES)
    tokenizers = import_extra("tokenizers", "pretrained")
    text, settings = files.text("tokenizer.json"), _settings(files)
    # None says that there is no such token.
    named = {x: settings[x] for x in (f"{x}_token" for x in _ROLES) if x in settings}
    try:
        spec = json.loads(text)
        set_word_starts(spec, files, settings)
        add_declared_tokens(spec, files, settings, [x for x in named.values() if x])
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
        if hasattr(tokenizer, "compile"):  # from version 1.0 on
            tokenizer.padding = tokenizer.truncation = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
    except Exception as error:  # tokenizers has no class of its own for its errors
        raise files.damaged("tokenizer.json", error) from None
    special = {
        k: x.get("content") if isinstance(x, dict) else x for k, x in named.items()
    }
    for role in ("bos_token", "eos_token"):
        if role not in special and (listed := _token_ids(files, f"{role}_id")):
            special[role] = tokenizer.id_to_token(listed[-1])
    special = {role: x for role, x in special.items() if x is not None}
    start, stop = (
        tokenizer.token_to_id(special[x]) if x in special else None
        for x in ("bos_token", "eos_token")
    )
    stops = dict.fromkeys([stop, *_token_ids(files, "eos_token_id")])
    stops = tuple(x for x in stops if x is not None)
    leads = list(tokenizer.encode("", add_special_tokens=True).ids)[:1] == [start]
    templates = read_template(files, settings)
    stop = stops[0] if stops else None
    return Tokenizer(start, stop, stops, leads, tokenizer, templates, special)
