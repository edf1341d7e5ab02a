"""The promises on files."""

import gzip
import re

import equinox as eqx
import pytest

from tests.contracts.cases import Reader, row

SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace(" ", "\t").replace("\n", "\t\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "tight colons": lambda text: text.replace(" : ", ": ").encode(),
    "lower case": lambda text: text.lower().encode(),
    "no EOF": lambda text: text.removesuffix("EOF\n").encode(),
}


def read(case, path, content):
    path.write_bytes(content)
    return case.fn(path)


@row("Files", Reader)
@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_as_people_save_it_reads_the_same(case, saving, tmp_path):
    clean = read(case, tmp_path / "clean", case.text.encode())
    assert eqx.tree_equal(
        read(case, tmp_path / "saved", SAVINGS[saving](case.text)), clean
    )


@row("Files", Reader)
def test_a_file_cut_anywhere_is_refused_or_loses_nothing(case, tmp_path):
    clean = read(case, tmp_path / "clean", case.text.encode())
    messages = []
    for length in range(len(case.text)):
        try:
            found = read(case, tmp_path / "cut_short", case.text[:length].encode())
        except ValueError as error:
            messages.append(str(error))
        else:
            assert eqx.tree_equal(found, clean), case.text[:length]
    assert all("cut_short" in message for message in messages)


@row("Files", Reader)
def test_a_damaged_file_is_refused_with_its_name_and_the_cause(case, tmp_path):
    assert any("limit" in cause for cause in case.damaged)
    for cause, text in case.damaged.items():
        with pytest.raises(ValueError, match=f"broken.txt.*{re.escape(cause)}"):
            read(case, tmp_path / "broken.txt", text.encode())


@row("Files", Reader, lambda case: case.name.startswith("io."))
def test_another_encoding_or_an_archive_is_refused_by_name(case, tmp_path):
    for content in case.text.encode("utf-16"), gzip.compress(case.text.encode()):
        with pytest.raises(ValueError, match=r"other\.txt.*utf-8"):
            read(case, tmp_path / "other.txt", content)


@row("Files", Reader, lambda case: case.name.startswith("io."))
def test_a_stray_byte_is_read_in_a_comment_and_placed_elsewhere(case, tmp_path):
    text = case.text.encode()
    clean = read(case, tmp_path / "clean", text)
    noted = b"# caf\xe9\n" + re.sub(rb"(?m)^COMMENT.*", b"\\g<0> \x96", text)
    assert eqx.tree_equal(read(case, tmp_path / "noted", noted), clean)
    with pytest.raises(ValueError, match=r"other\.txt: line 2 .* 0xa0 at column 1"):
        read(case, tmp_path / "other.txt", text.replace(b"\n", b"\n\xa0", 1))
    (tmp_path / "wide").write_text(case.text, "utf-16")
    assert eqx.tree_equal(case.fn(tmp_path / "wide", encoding="utf-16"), clean)
