"""What an earlier release stored still opens, and goes on as it did then."""

import equinox as eqx
import jax
import pytest

from tests.compatibility import storage
from tests.compatibility.things import FILES, THINGS
from tests.support import assert_close


@pytest.mark.parametrize("thing", THINGS, ids=lambda thing: thing.name)
def test_a_stored_state_opens_and_goes_on(thing):
    restored, expected = storage.read(thing.name, eqx.filter_eval_shape(thing.make))
    assert_close(jax.tree.leaves(thing.use(restored)), expected, thing.tolerance)


@pytest.mark.parametrize("file", FILES)
def test_a_saved_file_loads_whole(file):
    cls, thing = FILES[file]
    loaded = cls.load(storage.FOLDER / file)
    recorded, expected = storage.read(thing.name, loaded)
    assert eqx.tree_equal(loaded, recorded)
    assert_close(jax.tree.leaves(thing.use(loaded)), expected, thing.tolerance)


def test_every_stored_file_is_still_read():
    things = THINGS + [thing for _, thing in FILES.values()]
    names = [storage.path_of(thing.name).name for thing in things] + list(FILES)
    assert sorted(names) == sorted(x.name for x in storage.FOLDER.iterdir())


def test_a_state_of_another_layout_is_refused():
    name = "rl.ActiveDPOState"
    (thing,) = (x for x in THINGS if x.name == name)
    with pytest.raises(AssertionError, match="needs a migration"):
        storage.read(name, {"renamed": thing.make().design})
