"""Programs written against the recorded interface keep working."""

from typing import Literal

import pytest

from tests.compatibility import interface


def test_no_recorded_name_or_call_is_broken():
    assert not interface.all_breaks(interface.recorded(), interface.current())


def test_the_record_holds_all_that_is_public():
    advice = "Run python -m tests.compatibility.record"
    assert interface.current() == interface.recorded(), advice


OLD = ["x", "method='cg'", "*", "key", "rtol=..."]


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (None, "it is gone"),
        ("attribute", "it was"),
        (["method='cg'", "x", "*", "key", "rtol=..."], "positional parameters"),
        (["x", "*", "method='cg'", "key", "rtol=..."], "positional parameters"),
        (["x", "/", *OLD[1:]], "positional-only"),
        (OLD[:-1], "rtol is gone"),
        (["x", "method='lu'", *OLD[2:]], "the default of method"),
        ([*OLD[:-1], "rtol"], "the default of rtol"),
        ([*OLD, "atol"], "the new atol has no default"),
    ],
)
def test_each_kind_of_break_is_found(new, message):
    (found,) = interface.breaks(OLD, new)
    assert message in found


def test_an_addition_is_no_break():
    new = ["x", "method='cg'", "shift=...", "*", "rtol=...", "key=...", "atol=..."]
    assert not list(interface.breaks(OLD, new))


def test_a_renamed_option_is_a_break_and_a_tuned_default_is_none(monkeypatch):
    def old(x, method: Literal["cg", "lu"] = "cg", rtol=1e-3): ...
    def new(x, /, method: Literal["cg", "direct"] = "cg", rtol=1e-6): ...

    def record(fn):
        monkeypatch.setattr(interface, "public_names", lambda: {"f": fn})
        return interface.current()

    assert interface.all_breaks(record(old), record(new)) == [
        "f: a parameter has become positional-only",
        "f(method='lu'): it is gone",
    ]
