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
        name = folded if folded in _TEXTS + _SCORES else name
        if name in record:
            raise ValueError(f'has "{name}" twice')
        record[name] = value
    return record


def _is_chat(value: Any) -> bool:
    def is_message(x: Any) -> bool:
        fields = "role", "content"
        return isinstance(x, dict) and all(isinstance(x.get(k), str) for k in fields)

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _shared_length(chosen: Any, rejected: Any) -> int:
    """Counts the whole messages, or the letters of the whole words, that both share."""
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
    answers: list[Any] = [chosen, rejected]
    shared = _shared_length(*answers)
    if isinstance(prompt, list):
        repeated = shared >= len(prompt) and chosen[: len(prompt)] == prompt
        cut = len(prompt) if repeated else 0
        return prompt, chosen[cut:], rejected[cut:]
    if prompt is not None and all(x[0]["role"] == "assistant" for x in answers):
        return [{"role": "user", "content": prompt}], chosen, rejected
    if not shared:
        lack = 'has no "prompt", and its' if prompt is None else "has chats whose"
        raise ValueError(f'{lack} "chosen" and "rejected" do not begin alike')
    return chosen[:shared], chosen[shared:], rejected[shared:]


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
    `score_chosen` and `score_rejected`, must be on every line or on none.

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
        records, texts, first = [], [], None
        # Not splitlines(), which also splits at separators that JSON strings may hold.
        for number, line in enumerate(read_text(path, encoding).split("\n"), 1):
            if not line.strip():
                continue
            try:
                record = _record(line.removeprefix("\ufeff"))
                has = {k: record.get(v) is not None for k, v in _OPTIONAL.items()}
                first = first or has
                for what in has:
                    if has[what] != first[what]:
                        which = "has" if has[what] else "lacks"
                        raise ValueError(f"{which} {what}, unlike those before")
                texts.append(_separated(*(record.pop(x, None) for x in _TEXTS)))
            except ValueError as error:
                raise ValueError(f"line {number} {error}.") from None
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
