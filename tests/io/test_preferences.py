import json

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
        (FIRST.replace('"prompt"', '"question"'), 'lacks a "prompt"'),
        (FIRST.replace('"p"', '[{"from":"human"}]'), 'must have text as "prompt", or'),
        (FIRST.replace('""', '[{"role":"user","content":""}]'), "must have .* both as"),
        (FIRST.replace('"p"', '[{"role":"human","content":""}]'), "must have roles"),
    ],
    ids=lambda x: x[-20:],
)
def test_a_malformed_line_is_named_by_its_number(line, cause, tmp_path):
    with pytest.raises(ValueError, match=f"pairs.jsonl: line 3 {cause}"):
        read(tmp_path, f"{FIRST}\n\n{line}\n{FIRST}".encode())


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no pairs"):
        read(tmp_path, b"\n")


def test_another_encoding_is_refused_with_the_place_and_read_on_request(tmp_path):
    text = FIRST.replace("\u2028", " 5 €")
    with pytest.raises(ValueError, match=r"pairs.jsonl: line 2 .* 0x80 at column 29"):
        read(tmp_path, f"{text}\n".encode() + text.encode("cp1252"))
    for encoding in ("cp1252", "utf-16"):
        (path := tmp_path / "other.jsonl").write_text(text, encoding)
        assert io.read_preferences(path, encoding=encoding).chosen == ["a 5 €b"]


SYSTEM, ASK = {"role": "system", "content": "s"}, {"role": "user", "content": "p"}
YES, NO = ({"role": "assistant", "content": x} for x in ("yes", "no"))
CHAT = [ASK], [YES], [NO]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (CHAT, CHAT),
        (([ASK | {"role": "User "}], [YES], [NO]), CHAT),
        (("p", [ASK, YES], [ASK, NO]), CHAT),
        (([ASK], [ASK, YES], [ASK, NO]), CHAT),
        (("p", [YES], [NO]), CHAT),
        (([ASK], "yes", "no"), CHAT),
        (("p", [SYSTEM, ASK, YES], [SYSTEM, ASK, NO]), ([SYSTEM, ASK], [YES], [NO])),
        (("p", [SYSTEM, YES], [SYSTEM, NO]), ([SYSTEM, ASK], [YES], [NO])),
        (([SYSTEM, ASK], [ASK, YES], [ASK, NO]), ([SYSTEM, ASK], [YES], [NO])),
        (
            ([SYSTEM, ASK, YES], [SYSTEM, ASK | {"id": 2}, NO]),
            ([SYSTEM, ASK], [YES], [NO]),
        ),
        (([ASK, YES], [ASK, NO]), CHAT),
        (([ASK, YES], [ASK, YES]), ([ASK], [YES], [YES])),
        (([ASK, NO, ASK, YES], [ASK, NO, ASK, NO]), ([ASK, NO, ASK], [YES], [NO])),
        (("It is blue.", "It is black."), ("It is", " blue.", " black.")),
        (("天是蓝的", "天是绿的"), ("天是", "蓝的", "绿的")),
    ],
)
def test_the_forms_of_trl_give_a_prompt_and_two_answers(given, expected, tmp_path):
    record = dict(zip(("rejected", "chosen", "prompt"), given[::-1], strict=False))
    pairs = read(tmp_path, json.dumps(record).encode())
    assert pairs == (*([x] for x in expected), None, None, [{}])


def test_answers_with_no_prompt_in_them_are_refused(tmp_path):
    with pytest.raises(ValueError, match='line 1 has no "prompt"'):
        read(tmp_path, b'{"question": "p", "chosen": "yes", "rejected": "no"}')


ANSWERS = {"chosen": "It is 4", "rejected": "It is 5"}


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([ANSWERS | {"question": "2+2?"}], '"question" would be lost'),
        ([{"input": "p", "chosen": [SYSTEM, YES], "rejected": [SYSTEM, NO]}], "lost"),
        ([{"chosen": [SYSTEM, ASK, YES], "rejected": [SYSTEM, NO]}], "a user message"),
        ([ANSWERS | {"prompt": None}, ANSWERS | {"prompt": "p"}], "unlike line 2"),
        ([[ANSWERS]], "JSON Lines"),
    ],
)
def test_the_first_line_is_blamed_for_its_own_fault(lines, cause, tmp_path):
    with pytest.raises(ValueError, match=f"jsonl: line 1 .*{cause}"):
        read(tmp_path, "\n".join(map(json.dumps, lines)).encode())


def test_the_scores_have_a_second_spelling(tmp_path):
    line = ANSWERS | {"chosen_score": 2, "rejected_score": 1}
    assert read(tmp_path, json.dumps(line).encode())[3:5] == ([2], [1])
