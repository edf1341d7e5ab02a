"""The CSV readers of the examples."""

import pytest

from jaxopt_suite._examples import read_table
from tests.support import load_example


@pytest.mark.parametrize(
    "text",
    [
        "1,2.5\n3,4",
        "\ufeffx;y;\r\n1;2.5;\r\n;;\r\n3;4;\r\n",
        'Results\n\n"x"\t"y"\n1\t2.5\n3\t4\n',
        ",x,y\n0,1,2.5\n1,3,4\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text, tmp_path):
    (path := tmp_path / "table.csv").write_text(text, "utf-8")
    assert read_table(path).tolist() == [[1, 2.5], [3, 4]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y\n1,2\nTotal,2", "line 3 has 'Total'"),
        ("x,y\n1,2\n3", "line 3 has 1 of 2 cells"),
        ("3\n1,2", "line 1 has fewer cells"),
        ("x,y", "no rows"),
        ("\n", "empty"),
    ],
)
def test_a_damaged_table_is_refused_by_its_line(text, cause, tmp_path):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(SystemExit, match=f"table.csv: .*{cause}"):
        read_table(path)


def test_totals_are_neither_a_model_nor_an_item(tmp_path):
    (path := tmp_path / "scores.csv").write_text(
        "model,q1,q2,Mean\na,1,0,0.5\nb,TRUE,1,1\nTotal,2,1,1.5\n"
    )
    found = load_example("search/_score_tables").read(str(path))
    assert found.tolist() == [[1, 0], [1, 1]]
