"""Every example runs with --quick, and so does the code in the manual."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.examples
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
NO_HUB = "Cannot reach the model hub"
SCRIPTS = sorted((ROOT / "examples").rglob("[!_]*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name(path):
    return str(path.relative_to(ROOT))


@pytest.mark.parametrize("script", SCRIPTS, ids=name)
def test_an_example_prints_figures_and_saves_a_plot(script, tmp_path):
    done = subprocess.run(
        [sys.executable, script, "--quick"],
        cwd=tmp_path,
        env=os.environ | {"MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
    )
    if offline := re.search(f"^ConnectionError: ({NO_HUB}.*)", done.stderr, re.M):
        pytest.skip(offline[1])
    assert done.returncode == 0, done.stderr
    assert re.search(r"\d", done.stdout)
    assert list(tmp_path.glob("outputs/*.png"))


@pytest.mark.parametrize(
    "page", [x for x in PAGES if BLOCK.search(x.read_text())], ids=name
)
def test_the_code_on_a_page_runs_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(BLOCK.findall(page.read_text()))
    program = compile(code, str(page), "exec", dont_inherit=True)
    try:
        exec(program, {"__name__": "__main__"})
    except ConnectionError as error:
        if NO_HUB not in str(error):
            raise
        pytest.skip(str(error))
