"""Preference pairs as tokens: where an answer starts, where it ends, what is cut."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxopt_suite._core import checks
from jaxopt_suite.pretrained._tokenizer import Tokenizer
from jaxopt_suite.rl import TokenPairs

_MARK = "THE_ANSWER_GOES_ON_HERE"


class _Pair(NamedTuple):
    prompt: list[int]
    answers: list[list[int]]


def _split(prompt: list[int], wholes: list[list[int]]) -> _Pair:
    """A token that spans the end of the prompt belongs to the answer."""
    differs = (len(set(x)) > 1 for x in zip(prompt, *wholes, strict=False))
    shared = [*differs, True].index(True)
    return _Pair(prompt[:shared], [whole[shared:] for whole in wholes])


def _from_text(tokenizer: Tokenizer, prompt: str, answers: Sequence[Any]) -> _Pair:
    wholes = [tokenizer.encode(prompt + answer) for answer in answers]
    pair = _split(tokenizer.encode(prompt), wholes)
    start = tokenizer.start_token
    # An answer's first token needs one before it.
    if (tokenizer.adds_start_token or not pair.prompt) and pair.prompt[:1] != [start]:
        pair.prompt.insert(0, tokenizer.stop_tokens[0] if start is None else start)
    return pair


def _from_chat(
    tokenizer: Tokenizer, prompt: Any, answers: Sequence[Any], extra: dict[str, Any]
) -> _Pair:
    variables: dict[str, Any] = {"tools": extra.get("tools")} | (
        extra.get("chat_template_kwargs") or {}
    )
    if isinstance(variables["tools"], str):  # as data sets store a nested field
        variables["tools"] = json.loads(variables["tools"] or "null")

    def render(chats: Sequence[Any]) -> list[str]:
        return [tokenizer.chat(x, reply=False, **variables) for x in chats]

    *before, last = prompt
    marked = last | {"content": last["content"] + _MARK}
    if last["role"] == "assistant":  # the answers continue this message
        text = tokenizer.chat([*before, marked], reply=False, **variables)
        if _MARK not in text:
            raise ValueError("The template drops the message that is to be continued.")
        opening = text[: text.rindex(_MARK)]
        texts = render(
            [
                [*before, last | x | {"content": last["content"] + x["content"]}, *rest]
                for x, *rest in answers
            ]
        )
    else:
        opening = tokenizer.chat(prompt, **variables)
        texts = render([[*prompt, *x] for x in answers])
        # A template may write the prompt otherwise once an answer follows: Mistral's
        # drops the system message. The model will answer the first form.
        asked = tokenizer.chat([*before, marked], **variables).partition(_MARK)[0]
        asked = asked if opening.startswith(asked) else asked.rstrip()
        if not all(text.startswith(asked) for text in texts):
            wholes = render([[*before, marked, *x] for x in answers])
            if not all(_MARK in whole for whole in wholes):
                raise ValueError("The template drops the prompt's last message.")
            texts = [asked + whole.partition(_MARK)[2] for whole in wholes]
    pair = _split(tokenizer.encode(opening), list(map(tokenizer.encode, texts)))
    for answer in pair.answers:  # a template's line break after the turn is never drawn
        ends = [i for i, token in enumerate(answer) if token in tokenizer.stop_tokens]
        if ends and not tokenizer.decode(answer[ends[-1] :]).strip():
            del answer[ends[-1] + 1 :]
    return pair


def _truncated(
    pair: _Pair, length: int, prompt_length: int, start: int | None
) -> _Pair:
    room = max(length - max(map(len, pair.answers)), prompt_length)
    prompt = pair.prompt[-room:]
    if pair.prompt[0] == start and room > 1:
        prompt[0] = pair.prompt[0]
    return _Pair(prompt, [x[: length - len(prompt)] for x in pair.answers])


def encode_pairs(
    tokenizer: Tokenizer,
    pairs: Any,
    *,
    max_length: int = 512,
    prompt_length: int | None = None,
    chat: bool = False,
) -> TokenPairs:
    """Turns preference pairs into padded tokens, with a mask of the answers.

    Messages go through the chat template. If the prompt's last is the assistant's, the
    answers continue it. Strings are joined as they are, with no space between, after
    the start token if the model expects one or the prompt has no token of its own. Each
    answer ends with a stop token, unless it is cut. A pair that is too long loses the
    start of its prompt, and then the ends of its answers. All of an answer is in the
    mask, also a user's or a tool's turn inside it.

    Args:
        tokenizer: A `Tokenizer`.
        pairs: A result of `io.read_preferences`. The fields "tools" and
            "chat_template_kwargs" of a line are passed to the template.
        max_length: The most tokens in a prompt and one answer.
        prompt_length: A prompt is not cut below this. By default half of `max_length`.
        chat: Whether strings also go through the template, as a user's message and the
            assistant's.

    Examples:
        >>> from jaxopt_suite import io, pretrained
        >>> pairs = io.read_preferences("pairs.jsonl")  # doctest: +SKIP
        >>> pretrained.encode_pairs(tokenizer, pairs).tokens.shape  # doctest: +SKIP
        (1000, 2, 512)
    """
    checks.instance("tokenizer", tokenizer, Tokenizer, "a Tokenizer")
    if not hasattr(pairs, "chosen") or not len(pairs.chosen):
        raise TypeError(f"pairs must be an io.PreferencePairs, got {pairs!r:.60}.")
    if not tokenizer.stop_tokens:
        raise ValueError("tokenizer must have a stop token, to end the answers with.")
    max_length, chat = (
        checks.count("max_length", max_length, 2),
        checks.flag("chat", chat),
    )
    kept = max_length // 2 if prompt_length is None else prompt_length
    checks.in_range("prompt_length", checks.count("prompt_length", kept), 1, max_length)

    rows, truncated = [], []
    texts = zip(pairs.prompt, pairs.chosen, pairs.rejected, strict=True)
    for i, (prompt, *answers) in enumerate(texts):
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
            answers = [[{"role": "assistant", "content": x}] for x in answers]
        try:
            if isinstance(prompt, str):
                pair = _from_text(tokenizer, prompt, answers)
            else:
                extra = pairs.extra[i] if pairs.extra else {}
                pair = _from_chat(tokenizer, prompt, answers, extra)
            if not pair.prompt:
                raise ValueError("The template gives the prompt no tokens of its own.")
        except ValueError as error:
            raise ValueError(f"Cannot encode the pair at index {i}. {error}") from None
        for answer in pair.answers:
            if not answer or answer[-1] not in tokenizer.stop_tokens:
                answer.append(tokenizer.stop_tokens[0])
        rows.append(_truncated(pair, max_length, kept, tokenizer.start_token))
        truncated.append(rows[-1] != pair)

    starts = np.array([len(x.prompt) for x in rows])[:, None]
    ends = starts + [[len(answer) for answer in x.answers] for x in rows]
    columns = np.arange(ends.max())
    mask = columns < ends[..., None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate([x.prompt + a for x in rows for a in x.answers])
    answer_mask = mask & (columns >= starts[..., None])
    scores = pairs.score_chosen, pairs.score_rejected
    return TokenPairs(tokens, mask, answer_mask, *scores, np.array(truncated))
