"""Preference pairs about restaurants, and a rule that scores an answer."""

import re

import numpy as np

from jaxopt_suite import io

_NAMES = "golden gate", "blue door", "old mill", "red lion", "sea view", "little star"
_FOODS = "thai", "french", "indian", "greek", "mexican", "korean"
_AREAS = "north beach", "mission", "the harbour", "downtown"
_UNSAID = {"yes", "no", "none", "dont_care", "dontcare"}


def made_up(count: int) -> io.PreferencePairs:
    """Returns pairs whose chosen answer gives more of the prompt's facts."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(count):
        name, food, area = (rng.choice(x) for x in (_NAMES, _FOODS, _AREAS))
        answers = (
            f"{name} is a restaurant.",
            f"{name} serves {food} food.",
            f"{name} serves {food} food near {area}.",
        )
        low, high = sorted(rng.permutation(3)[:2])
        prompt = f"inform(name='{name}',food={food},near='{area}')"
        rows.append((prompt, answers[high], answers[low], 2 + 2 * high, 2 + 2 * low))
    prompt, chosen, rejected, better, worse = map(list, zip(*rows, strict=True))
    scores = np.array([better, worse], np.float32)
    return io.PreferencePairs(
        prompt, chosen, rejected, scores[0], scores[1], [{}] * count
    )


def shorten(prompt: str) -> str:
    """Drops the punctuation of a dialogue act, which is half of its tokens."""
    if re.fullmatch(r"\??\w+\(.*\)", prompt):
        prompt = re.sub(r"[(),='_]+", " ", prompt).strip()
    return prompt + "\n"


def facts(prompt: str) -> list[str]:
    """Returns a dialogue act's slot values, or the long words of any other prompt."""
    values = re.findall(r"=\s*'?([^,')]+)", prompt.lower())
    return sorted(set(values or re.findall(r"\w{5,}", prompt.lower())) - _UNSAID)


def coverage(prompt: str, answer: str) -> float:
    """Returns the share of the prompt's facts that the answer mentions."""
    wanted = [rf"\b{re.escape(x)}\b" for x in facts(prompt)]
    return sum(bool(re.search(x, answer.lower())) for x in wanted) / max(len(wanted), 1)
