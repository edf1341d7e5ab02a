"""Every public name is held to the contract, and documented."""

import inspect
import re

import pytest

from tests.contracts.cases import registry
from tests.support import ROOT, public_names, run_python

PUBLIC = public_names()
FUNCTIONS = [name for name, value in PUBLIC.items() if inspect.isfunction(value)]


def test_every_public_name_is_registered_or_exempt():
    registered = {case.name.partition(":")[0] for x in registry() for case in x.CASES}
    exempt = {name for x in registry() for name in getattr(x, "EXEMPT", {})}
    assert not registered & exempt
    assert {x for x in registered | exempt if not x.startswith("_")} == set(PUBLIC)


def test_every_public_name_is_in_the_reference():
    pages = "".join(x.read_text() for x in (ROOT / "docs" / "api").glob("*.md"))
    listed = re.findall(r"\.\. auto\w+:: jaxopt_suite\.([\w.]+)", pages)
    assert sorted(listed) == sorted(PUBLIC)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_has_every_argument_and_an_example(name):
    text = inspect.getdoc(PUBLIC[name])
    assert ">>>" in text
    for argument in inspect.signature(PUBLIC[name]).parameters:
        assert re.search(rf"^    \**{argument}: ", text, re.MULTILINE), argument


def test_importing_starts_no_backend_and_changes_no_setting():
    code = """
import sys, jaxopt_suite
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
for name in jaxopt_suite.__all__:
    getattr(jaxopt_suite, name)
print([key for key, value in before.items() if jax.config.values[key] != value])
assert "matplotlib" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
"""
    assert run_python(code).stdout.strip() == "[]"


def test_only_the_lowest_floors_hold_the_machinery():
    for path in (ROOT / "jaxopt_suite").glob("[!_]*/**/*.py"):
        assert not re.search(r"\bvary_like\b|_core\._loop", path.read_text()), path


def test_the_guide_shows_the_solver_that_the_contract_runs():
    _, _, code = (ROOT / "tests/core/newton.py").read_text().split("\n", 2)
    assert code in (ROOT / "CONTRIBUTING.md").read_text()


def test_each_paper_links_a_source_file():
    rows = re.findall(r"^\| \[.*", (ROOT / "docs/papers.md").read_text(), re.MULTILINE)
    assert len(rows) == 38
    for row in rows:
        (path, *_) = re.findall(r"\(\.\./(jaxopt_suite/\S+\.py)\)", row)
        assert (ROOT / path).exists(), path
