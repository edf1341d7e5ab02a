"""Preference pairs in JSON Lines."""

import json
from typing import Any, NamedTuple

import numpy as np

from jaxopt_suite.io._text import Path, naming, read_text

_TEXTS = "prompt", "chosen", "rejected"
_SCORES = "score_chosen", "score_rejected"
_LARGEST = float(np.finfo(np.float32).max)


class PreferencePairs(NamedTuple):
    """What `read_preferences` returns. Each field has an entry for each pair.

    Attributes:
        prompt: The prompts.
        chosen: The better answers.
        rejected: The worse answers.
        score_chosen: A float32 array, or None if the file has no scores.
        score_rejected: The same of the worse answers.
        extra: A dict of each line's other fields.
    """

    prompt: list[str]
    chosen: list[str]
    rejected: list[str]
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
        if name not in record:
            raise ValueError(f'has no "{name}"')
        if not isinstance(record[name], str):
            raise ValueError(f'must have text as "{name}", got {record[name]!r:.40}')
    if any(record.get(name) is not None for name in _SCORES):
        for name in _SCORES:
            value = record.get(name)
            if type(value) not in (int, float) or not abs(value or 0) <= _LARGEST:
                raise ValueError(
                    f'must have a finite number as "{name}", got {value!r:.40}'
                )
    return record


def read_preferences(path: Path) -> PreferencePairs:
    """Reads JSON Lines of `prompt`, `chosen` and `rejected`, with optional scores.

    The numbers `score_chosen` and `score_rejected` must be on every line or on none.
    Blank lines are skipped. The format has no end mark, so a file that was cut exactly
    between two lines reads as a shorter one.

    Args:
        path: A text file with one JSON object on each line.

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
        records, scored = [], None
        # Not splitlines(), which also splits at separators that JSON strings may hold.
        for number, line in enumerate(read_text(path).split("\n"), 1):
            if not line.strip():
                continue
            try:
                record = _record(line.removeprefix("\ufeff"))
            except ValueError as error:
                raise ValueError(f"line {number} {error}.") from None
            has_scores = record.get(_SCORES[0]) is not None
            if scored not in (None, has_scores):
                which = "has" if has_scores else "lacks"
                raise ValueError(f"line {number} {which} scores, unlike those before.")
            scored = has_scores
            records.append(record)
        if not records:
            raise ValueError("it holds no pairs.")
    prompt, chosen, rejected, better, worse = (
        [record.pop(name, None) for record in records] for name in _TEXTS + _SCORES
    )
    return PreferencePairs(
        prompt,
        chosen,
        rejected,
        np.array(better, np.float32) if scored else None,
        np.array(worse, np.float32) if scored else None,
        records,
    )
