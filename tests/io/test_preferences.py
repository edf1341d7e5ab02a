import equinox as eqx
import pytest

from jaxopt_suite import io
from tests.contracts.test_files import SAVINGS

FIRST = '{"prompt":"p","chosen":"a\u2028b","rejected":"","score_chosen":5,"score_rejected":2.5}'  # noqa: E501
SECOND = FIRST.replace('"p"', '"q","split" : "test"')


def read(tmp_path, content):
    (path := tmp_path / "pairs.jsonl").write_bytes(content)
    return io.read_preferences(path)


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_as_people_save_it_reads_the_same(saving, tmp_path):
    text = f"{FIRST}\n{SECOND}\n"
    pairs = read(tmp_path, SAVINGS[saving](text))
    assert pairs[:3] == (["p", "q"], ["a\u2028b"] * 2, ["", ""])
    assert pairs.score_rejected.tolist() == [2.5, 2.5]
    assert pairs.extra == [{}, {"split": "test"}]
    assert eqx.tree_equal(pairs, read(tmp_path, text.encode()))


def test_scores_are_optional_and_names_may_have_capitals(tmp_path):
    pairs = read(tmp_path, b'{"Prompt": "p", "CHOSEN": "a", "rejected": "b"}')
    assert pairs == (["p"], ["a"], ["b"], None, None, [{}])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (FIRST[:-1], "is not one JSON object"),
        (FIRST + FIRST, "is not one JSON object"),
        ("[1]", "must be a JSON object"),
        ("[" * 100_000, "is nested"),
        (FIRST.replace('"chosen"', '"best"'), 'has no "chosen"'),
        (FIRST.replace('"rejected"', '"chosen"'), 'has "chosen" twice'),
        (FIRST.replace('"p"', "[]"), 'must have text as "prompt"'),
        *((FIRST.replace("2.5", x), "must have a finite") for x in ("NaN", "1e39")),
        *((FIRST.replace("2.5", x), "must have a finite") for x in ("null", '"2"')),
        ('{"prompt":"","chosen":"","rejected":""}', "lacks scores"),
    ],
    ids=lambda x: x[-20:],
)
def test_a_malformed_line_is_named_by_its_number(line, cause, tmp_path):
    with pytest.raises(ValueError, match=f"pairs.jsonl: line 3 {cause}"):
        read(tmp_path, f"{FIRST}\n\n{line}\n{FIRST}".encode())


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no pairs"):
        read(tmp_path, b"\n")
