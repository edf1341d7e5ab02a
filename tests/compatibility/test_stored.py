"""What an earlier release stored still opens, and goes on as it did then."""

import equinox as eqx
import jax
import pytest

from tests.compatibility import storage
from tests.compatibility.things import FILES, THINGS
from tests.support import assert_close


# Beside the contract's rows for the same case, which have compiled most of it.
@pytest.mark.parametrize(
    "thing",
    [pytest.param(x, id=x.name, marks=pytest.mark.xdist_group(x.name)) for x in THINGS],
)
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


def test_a_new_python_number_is_refused_as_it_shifts_an_eqx_file(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "FOLDER", tmp_path)
    state = {"weights": jax.numpy.ones(2)}
    storage.write("module", state, ())
    storage.read("module", state | {"activation": abs})
    with pytest.raises(AssertionError, match="its Python numbers"):
        storage.read("module", state | {"scale": 0.5})
