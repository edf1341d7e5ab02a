"""Text to padded tokens and back, and the model's chat format."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, import_extra
from jaxopt_suite.pretrained._files import Files, Name


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer, as `load_tokenizer` returns it. It runs on the host.

    Attributes:
        start_token: The token that begins a text, or None. It is added only on request.
        stop_token: The token that ends a text or a turn of a chat, or None.
    """

    start_token: int | None
    stop_token: int | None
    _compiled: Any = dataclasses.field(repr=False)
    _template: str | None = dataclasses.field(repr=False)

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
                it, as `editing.edit_facts` does.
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
        self, messages: str | Sequence[Mapping[str, str]], *, reply: bool = True
    ) -> str:
        """Returns a conversation as the text that the model was tuned on.

        The model's template is rendered in Jinja's sandbox.

        Args:
            messages: Dictionaries with a "role" ("system", "user" or "assistant") and a
                "content", or one string from the user.
            reply: Whether to open the assistant's turn at the end.
        """
        if self._template is None:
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

        def refuse(reason: str) -> NoReturn:
            raise ValueError(f"The chat template refuses these messages: {reason}")

        sandbox = import_extra("jinja2.sandbox", "pretrained")
        jinja = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True
        )
        special = {"bos_token": self.start_token, "eos_token": self.stop_token}
        return jinja.from_string(self._template).render(
            messages=messages,
            add_generation_prompt=checks.flag("reply", reply),
            raise_exception=refuse,
            **{
                name: self._compiled.id_to_token(token)
                for name, token in special.items()
                if token is not None
            },
        )


def load_tokenizer(name: Name, *, revision: str | None = None) -> Tokenizer:
    """Loads a language model's tokenizer. It raises as `load_language_model` does.

    Args:
        name: A folder with config.json and tokenizer.json, or a name on the hub.
        revision: The hub's branch, tag or commit.

    Examples:
        >>> from jaxopt_suite import pretrained
        >>> name = "distilbert/distilgpt2"
        >>> pretrained.load_tokenizer(name).encode("The city")  # doctest: +SKIP
        [464, 1748]
    """
    files = Files(name, revision)
    tokenizers = import_extra("tokenizers", "pretrained")
    config, path = files.settings("config.json"), files.need("tokenizer.json")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        tokenizer.padding = tokenizer.truncation = None
        compiled = tokenizer.compile()
    except Exception as error:  # tokenizers has no class of its own for its errors
        raise files.damaged("tokenizer.json", error) from None
    extras = "tokenizer_config.json"
    template = files.find(extras) and files.settings(extras).get("chat_template")
    if not isinstance(template, str):
        try:
            found = files.find("chat_template.jinja")
        except (ConnectionError, FileNotFoundError):  # most models have no such file
            found = None
        template = found.read_text("utf-8-sig") if found else None
    start, stop = (config.get(f"{x}_token_id") for x in ("bos", "eos"))
    stop = stop[-1] if isinstance(stop, list) else stop
    return Tokenizer(start, stop, compiled, template)
