"""Programs written against the recorded interface keep working."""

import pytest

from tests.compatibility import interface


def test_no_recorded_name_or_call_is_broken():
    assert not interface.all_breaks(interface.recorded(), interface.current())


def test_the_record_holds_all_that_is_public():
    advice = "Run python -m tests.compatibility.record"
    assert interface.current() == interface.recorded(), advice


OLD = ["x", "scale=1", "*", "key", "rtol=None"]


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (None, "it is gone"),
        ("attribute", "it was"),
        (["scale=1", "x", "*", "key", "rtol=None"], "positional"),
        (["x", "*", "scale=1", "key", "rtol=None"], "positional"),
        (["x", "scale=1", "*", "key"], "rtol is gone"),
        (["x", "scale=2", "*", "key", "rtol=None"], "the default of scale"),
        (["x", "scale=1", "*", "key", "rtol"], "the default of rtol"),
        ([*OLD, "atol"], "the new atol has no default"),
    ],
)
def test_each_kind_of_break_is_found(new, message):
    (found,) = interface.breaks(OLD, new)
    assert message in found


def test_an_addition_is_no_break():
    new = ["x", "scale=1", "shift=0", "*", "rtol=None", "key=None", "atol=0"]
    assert not list(interface.breaks(OLD, new))
