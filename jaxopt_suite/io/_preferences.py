"""Preference pairs in JSON Lines."""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from jaxopt_suite.io._text import Path, naming, read_text

_TEXTS = "prompt", "chosen", "rejected"
_SCORES = "score_chosen", "score_rejected"
# A template would write any other role out as it is, and the model would not know it.
_ROLES = "system", "developer", "user", "assistant", "tool", "function", "ipython"
_OPTIONAL = {"scores": "score_chosen", 'a "prompt"': "prompt"}
_OTHER_SCORES = "chosen_score", "rejected_score"
_QUESTIONS = "question", "instruction", "input", "query"
# What an assistant says beside its content. A message's other fields are bookkeeping.
_SAID = "tool_calls", "function_call", "reasoning_content", "reasoning", "thinking"
_LARGEST = float(np.finfo(np.float32).max)


class PreferencePairs(NamedTuple):
    """What `read_preferences` returns. Each field has an entry for each pair.

    A pair's three texts are all strings, or all lists of messages.

    Attributes:
        prompt: The prompts.
        chosen: The better answers.
        rejected: The worse answers.
        score_chosen: A float32 array, or None if the file has no scores.
        score_rejected: The same of the worse answers.
        extra: A dict of each line's other fields.
    """

    prompt: list[Any]
    chosen: list[Any]
    rejected: list[Any]
    score_chosen: np.ndarray | None
    score_rejected: np.ndarray | None
    extra: list[dict[str, Any]]


def _unique(items: list[tuple[str, Any]]) -> dict[str, Any]:
    record = {}
    for name, value in items:
        folded = name.strip().lower()
        name = folded if folded in _TEXTS + _SCORES + _OTHER_SCORES else name
        if name in record:
            raise ValueError(f'has "{name}" twice')
        record[name] = value
    return record


def _is_chat(value: Any) -> bool:
    def is_message(x: Any) -> bool:
        fields = "role", "content"
        return isinstance(x, dict) and all(isinstance(x.get(k), str) for k in fields)

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _said(chat: Any) -> list[list[Any]]:
    return [[x.get(k) or None for k in ("role", "content", *_SAID)] for x in chat]


def _has_user(chat: Any) -> bool:
    return any(x["role"] == "user" for x in chat)


def _shared_length(chosen: Any, rejected: Any) -> int:
    """Counts the whole messages, or the letters of the whole words, that both share."""
    if isinstance(chosen, list):
        chosen, rejected = _said(chosen), _said(rejected)
    differs = (a != b for a, b in zip(chosen, rejected, strict=False))
    count = [*differs, True].index(True)
    if isinstance(chosen, list):  # equal chats still end in an answer
        return min(count, len(chosen) - 1, len(rejected) - 1)
    last_space = re.search(r"(?<=\S)\s+\S*\Z", chosen[:count])
    return last_space.start() if last_space else count


def _separated(prompt: Any, chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """Returns a prompt, and answers of its kind that do not repeat it."""
    if type(chosen) is not type(rejected):
        raise ValueError('must have "chosen" and "rejected" both as text or messages')
    if isinstance(chosen, str) and isinstance(prompt, str):
        return prompt, chosen, rejected
    if isinstance(chosen, str) and prompt:
        a, b = ([{"role": "assistant", "content": x}] for x in (chosen, rejected))
        return prompt, a, b
    shared = _shared_length(chosen, rejected)
    if isinstance(prompt, list):  # the answers may repeat it, or its end
        sizes = range(1, min(shared, len(prompt)) + 1)
        repeats = (n for n in sizes if _said(chosen[:n]) == _said(prompt[-n:]))
        cut = max(repeats, default=0)
        return prompt, chosen[cut:], rejected[cut:]
    if prompt is not None and not _has_user(chosen[:shared]):
        roles = [role for role, *_ in _said(chosen[:shared])]
        cut = [*roles, "assistant"].index("assistant")
        question = {"role": "user", "content": prompt}
        return [*chosen[:cut], question], chosen[cut:], rejected[cut:]
    if not shared:
        raise ValueError(
            'has no "prompt", and its "chosen" and "rejected" do not begin alike'
        )
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _texts(record: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Takes the texts out of a record, unless the question is lost or in an answer."""
    given = [record.pop(x, None) for x in _TEXTS]
    prompt, *answers = found = _separated(*given)
    for name, answer in zip(_TEXTS[1:], answers, strict=True):
        if isinstance(answer, list) and answer[0]["role"] != "assistant":
            raise ValueError(
                f'has a {answer[0]["role"]} message in "{name}" that is not in the '
                "prompt. An answer must begin with the assistant"
            )
    for name, value in record.items() if given[0] is None else ():
        if value and name.strip().lower() in _QUESTIONS:
            text = isinstance(prompt, str)
            if not (str(value).strip() in prompt if text else _has_user(prompt)):
                raise ValueError(
                    f'has no "prompt", and its "{name}" would be lost. Put all that '
                    'the model is to read in "prompt"'
                )
    return found


def _record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, object_pairs_hook=_unique, strict=False)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"is not one JSON object: {cause}") from None
    except RecursionError:
        raise ValueError("is nested beyond the limit") from None
    if not isinstance(record, dict):
        raise ValueError(f"must be a JSON object, got {line.strip()[:40]}")
    for name in _TEXTS:
        if name == "prompt" and record.get(name) is None:
            continue
        if name not in record:
            raise ValueError(f'has no "{name}"')
        if not (isinstance(record[name], str) or _is_chat(record[name])):
            raise ValueError(
                f'must have text as "{name}", or messages with a "role" and a '
                f'"content", got {record[name]!r:.40}'
            )
        for message in record[name] if isinstance(record[name], list) else ():
            given, message["role"] = message["role"], message["role"].strip().lower()
            if message["role"] not in _ROLES:
                raise ValueError(
                    f"must have roles among {', '.join(_ROLES)}, got {given!r:.40}"
                )
    for name, other in zip(_SCORES, _OTHER_SCORES, strict=True):
        record.setdefault(name, record.get(other))
    if any(record.get(name) is not None for name in _SCORES):
        for name in _SCORES:
            value = record.get(name)
            if type(value) not in (int, float) or not abs(value or 0) <= _LARGEST:
                raise ValueError(
                    f'must have a finite number as "{name}", got {value!r:.40}'
                )
    return record


def read_preferences(path: Path, *, encoding: str = "utf-8") -> PreferencePairs:
    """Reads JSON Lines of `prompt`, `chosen` and `rejected`, with optional scores.

    It takes the forms of TRL. A text is a string, or a list of messages with a "role"
    and a "content". Without a prompt, or where the answers are whole chats, the prompt
    is the words or messages with which both answers begin. The prompt, and the numbers
    `score_chosen` and `score_rejected`, must be on every line or on none. The scores
    may also be named `chosen_score` and `rejected_score`.

    Blank lines are skipped. The format has no end mark, so a file that was cut exactly
    between two lines reads as a shorter one.

    Args:
        path: A text file with one JSON object on each line.
        encoding: The file's, such as "cp1252". It is never guessed.

    Raises:
        ValueError: With the file's name, the line's number and the cause.

    Examples:
        >>> import pathlib, tempfile
        >>> from jaxopt_suite import io
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "pairs.jsonl")
        ...     _ = path.write_text('{"prompt": "2+2", "chosen": "4", "rejected": "5"}')
        ...     io.read_preferences(path).chosen
        ['4']
    """
    with naming(path):
        records, texts, first, start = [], [], None, 0
        # Not splitlines(), which also splits at separators that JSON strings may hold.
        for number, line in enumerate(read_text(path, encoding).split("\n"), 1):
            if not line.strip():
                continue
            line = line.removeprefix("\ufeff")
            if not first and (line.lstrip().startswith("[") or line.strip() == "{"):
                raise ValueError(
                    f"line {number} opens a JSON array or an indented object. Save the "
                    "file as JSON Lines, with one object on each line."
                )
            blamed = number
            try:
                record = _record(line)
                has = {k: record.get(v) is not None for k, v in _OPTIONAL.items()}
                first, start = (first, start) if first else (has, number)
                for what in has:
                    if has[what] != first[what]:
                        blamed, other = (
                            (start, number) if has[what] else (number, start)
                        )
                        raise ValueError(f"lacks {what}, unlike line {other}")
                texts.append(_texts(record))
            except ValueError as error:
                raise ValueError(f"line {blamed} {error}.") from None
            records.append(record)
        if not first:
            raise ValueError("it holds no pairs.")
    prompt, chosen, rejected = map(list, zip(*texts, strict=True))
    better, worse = ([x.pop(name, None) for x in records] for name in _SCORES)
    scored = first["scores"]
    return PreferencePairs(
        prompt,
        chosen,
        rejected,
        np.array(better, np.float32) if scored else None,
        np.array(worse, np.float32) if scored else None,
        records,
    )
