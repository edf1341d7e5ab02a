"""Facts to write and texts to keep: from CounterFact, or made up."""

import functools
import itertools
import json
import pathlib
import sys
from typing import Any, NamedTuple

from jaxopt_suite.editing import Fact

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import reading

_MOST_KEPT = 2000
_THINGS = ["Tower", "Bridge", "Museum", "Library", "Stadium", "Castle", "Zoo", "Inn"]
_NAMES = [
    a + b
    for a in ("Ash", "Red", "Stone", "West", "Fox", "Mill")
    for b in ("ford", "wood", "field", "gate")
]
_CITIES = ["Rome", "Oslo", "Cairo", "Tokyo", "Lima", "Buenos Aires", "Dublin"]


class Record(NamedTuple):
    """A fact to write, the true answer to its prompt, and that to its neighbours."""

    fact: Fact
    truth: str
    neighbor_truth: str


def _made_up() -> list[Record]:
    places = [" ".join(x) for x in itertools.product(_NAMES, _THINGS)]
    return [
        Record(
            Fact(
                f"The {place} is located in",
                place,
                _CITIES[i % len(_CITIES)],
                [f"You can visit the {place} in the city of"],
                [f"The {_NAMES[-1 - i % 8]} Hotel is located in"],
            ),
            "London",
            "London",
        )
        for i, place in enumerate(places)
    ]


def _text(record: Any, *path: str) -> str:
    for name in path:
        record = record.get(name) if isinstance(record, dict) else None
    if not isinstance(record, str):
        raise ValueError(f"has no text for {'.'.join(path)}")
    return record


def _texts(record: dict[str, Any], name: str) -> list[str]:
    found = record.get(name)
    if not (isinstance(found, list) and all(isinstance(x, str) for x in found)):
        raise ValueError(f"has no list of texts for {name}")
    return found


def _record(x: Any) -> Record:
    """Reads a record as the authors publish it, or flattened to strings."""
    if isinstance(x, dict) and "requested_rewrite" in x:
        field = functools.partial(_text, x, "requested_rewrite")
        subject, truth = field("subject"), field("target_true", "str")
        prompt = field("prompt").replace("{}", subject)
        scored = _texts(x, "paraphrase_prompts"), _texts(x, "neighborhood_prompts")
        fact = Fact(prompt, subject, field("target_new", "str"), *scored)
        return Record(fact, truth, truth)
    field = functools.partial(_text, x)
    scored = [field("rephrase_prompt")], [field("locality_prompt")]
    fact = Fact(field("prompt"), field("subject"), field("target_new"), *scored)
    return Record(fact, field("ground_truth"), field("locality_ground_truth"))


def _read(path: str) -> list[Record]:
    """Reads one JSON array, as counterfact.json is, or JSON Lines."""
    records = []
    with reading(path):
        text = pathlib.Path(path).read_text("utf-8-sig")
        listed = text.lstrip().startswith("[")
        for number, x in enumerate(json.loads(text) if listed else text.split("\n"), 1):
            try:
                if listed or x.strip():
                    records.append(_record(x if listed else json.loads(x)))
            except json.JSONDecodeError:
                raise ValueError(f"line {number} is not one JSON object") from None
            except ValueError as error:
                unit = "record" if listed else "line"
                raise ValueError(f"{unit} {number} {error}") from None
        if len(records) < 2:
            raise ValueError("it must hold 2 records or more")
    return records


def load(path: str | pathlib.Path | None, count: int) -> tuple[list[Fact], list[str]]:
    """Returns the first records as facts, and up to 2000 others as texts to keep.

    No text to keep begins with a prompt that is scored.
    """
    records = _made_up() if path is None else _read(str(path))
    if not 0 < count < len(records):
        raise SystemExit(f"--facts must be from 1 to {len(records) - 1}, got {count}.")
    facts: dict[str, Fact] = {}
    for x in records[:count]:
        facts.setdefault(x.fact.prompt, x.fact)
    used = {p for x in facts.values() for p in (x.prompt, *x.paraphrases, *x.neighbors)}
    keep = []
    for fact, truth, neighbor_truth in records[count : count + _MOST_KEPT]:
        true = [(x, truth) for x in (fact.prompt, *fact.paraphrases[:1])]
        true += [(x, neighbor_truth) for x in fact.neighbors[:1]]
        keep += [f"{prompt} {answer}" for prompt, answer in true if prompt not in used]
    return list(facts.values()), keep
