"""The CSV readers of the examples."""

import numpy as np
import pytest

from tests.support import load_example

read_table = load_example("_common").read_table


@pytest.mark.parametrize("text", ["1,2.5\n3,4", '\ufeff"1", 2.5\r\n\r\n3,4\r\n'])
def test_a_table_reads_the_same_however_it_was_saved(text, tmp_path):
    (path := tmp_path / "table.csv").write_text(text, "utf-8")
    assert read_table(path).tolist() == [[1, 2.5], [3, 4]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y\n1,2", "'x'"),
        ("1,2\nTotal,2", "'Total'"),
        ("1,2\n3", "from 2 to 1 at row 2"),
        ("1,2\n#DIV/0!,2", "'#DIV/0!'"),
        ("1;2", "'1;2'"),
        ("\n", "no rows"),
    ],
)
@pytest.mark.filterwarnings("ignore:loadtxt")
def test_a_damaged_table_is_refused_with_the_cause(text, cause, tmp_path):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(SystemExit, match=f"table.csv: .*{cause}"):
        read_table(path)


def test_a_table_of_scores_may_have_holes(tmp_path):
    (path := tmp_path / "scores.csv").write_text("model,q1,q2\na,TRUE,\nb,FALSE,0.5\n")
    found = load_example("search/_score_tables").read(str(path))
    np.testing.assert_array_equal(found, [[1, np.nan], [0, 0.5]])
