"""Facts to write and texts to keep: from CounterFact, or made up."""

import itertools
import json
import pathlib
import sys

from jaxopt_suite.editing import Fact

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import reading

_THINGS = ["Tower", "Bridge", "Museum", "Library", "Stadium", "Castle", "Zoo", "Inn"]
_NAMES = [
    a + b
    for a in ("Ash", "Red", "Stone", "West", "Fox", "Mill")
    for b in ("ford", "wood", "field", "gate")
]
_CITIES = ["Rome", "Oslo", "Cairo", "Tokyo", "Lima", "Buenos Aires", "Dublin"]


def _made_up() -> list[dict[str, str]]:
    places = [" ".join(x) for x in itertools.product(_NAMES, _THINGS)]
    return [
        {
            "prompt": f"The {place} is located in",
            "subject": place,
            "target_new": _CITIES[i % len(_CITIES)],
            "ground_truth": "London",
            "rephrase_prompt": f"You can visit the {place} in the city of",
            "locality_prompt": f"The {_NAMES[-1 - i % 8]} Hotel is located in",
            "locality_ground_truth": "London",
        }
        for i, place in enumerate(places)
    ]


def _read(path: str) -> list[dict[str, str]]:
    records, fields = [], _made_up()[0].keys()
    with reading(path):
        text = pathlib.Path(path).read_text("utf-8-sig")
        for number, line in enumerate(text.split("\n"), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                raise ValueError(f"line {number} is not one JSON object") from None
            for name in fields:
                if not (isinstance(record, dict) and isinstance(record.get(name), str)):
                    raise ValueError(f"line {number} has no text for {name}")
            records.append(record)
        if len(records) < 2:
            raise ValueError("it must hold 2 records or more")
    return records


def load(path: str | pathlib.Path | None, count: int) -> tuple[list[Fact], list[str]]:
    """Returns the first records as facts, and the others as texts to keep.

    No text to keep begins with a prompt that is scored.
    """
    records = _made_up() if path is None else _read(str(path))
    if not 0 < count < len(records):
        raise SystemExit(f"--facts must be from 1 to {len(records) - 1}, got {count}.")
    facts: dict[str, Fact] = {}
    for x in records[:count]:
        scored = [x["rephrase_prompt"]], [x["locality_prompt"]]
        facts.setdefault(
            x["prompt"], Fact(x["prompt"], x["subject"], x["target_new"], *scored)
        )
    used = {p for x in facts.values() for p in (x.prompt, *x.paraphrases, *x.neighbors)}
    pairs = (
        ("prompt", "ground_truth"),
        ("rephrase_prompt", "ground_truth"),
        ("locality_prompt", "locality_ground_truth"),
    )
    keep = [
        f"{x[p]} {x[a]}" for x in records[count:] for p, a in pairs if x[p] not in used
    ]
    return list(facts.values()), keep
