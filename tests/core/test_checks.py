import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from jaxopt_suite import distributed, dp, search, transport
from jaxopt_suite._core import checks
from tests.support import two_devices


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((np.ones(2, "f4"), 1.0, np.float64(2), np.ones(2, int)), "float32"),
        ((np.ones(2, "f4"), np.ones(2)), "float64"),
        ((np.ones(2, "f2"),), "float32"),
        ((np.ones(2, int), 1), "float64"),
    ],
)
def test_the_dtype_follows_the_float_arrays(values, expected):
    assert checks.float_dtype(*(checks.real_array("x", x) for x in values)) == expected


def test_large_integers_do_not_wrap_around():
    assert checks.real_array("x", np.array([2**40]))[0] == 2.0**40
    assert checks.real_array("x", 2**40) == 2.0**40
    with pytest.raises(ValueError, match="x must hold 32-bit integers"):
        checks.integer_array("x", np.array([2**40]))


@pytest.mark.parametrize("value", [None, "1", [[1], [1, 2]], 1j, np.ma.masked_all(2)])
def test_what_is_no_real_array(value):
    with pytest.raises(TypeError, match=r"x must .* got"):
        checks.real_array("x", value)


def test_a_list_stays_concrete_under_jit():
    seen = []
    jax.jit(lambda: seen.append(checks.concrete(checks.integer_array("x", [1, 2]))))()
    assert seen[0].tolist() == [1, 2]


def test_shape_errors_say_what_was_expected_and_what_came():
    checks.shape("h", np.ones((4, 2, 3)), ..., "rows", 3)
    with pytest.raises(
        ValueError, match=r"h must have shape \(3,\) for G, got shape \(2,\)"
    ):
        checks.shape("h", np.ones(2), 3, because="for G")


def test_raw_and_typed_keys_are_the_same():
    assert checks.key(jax.random.PRNGKey(3)) == checks.key(jax.random.key(3))
    with pytest.raises(TypeError, match="one random key"):
        checks.key(jax.random.split(jax.random.key(0)))


def test_a_tuple_may_mix_a_shard_with_a_number():
    spec = jax.sharding.PartitionSpec("devices")
    joined = jax.shard_map(
        lambda x: checks.real_array("values", (x[0], 2.0)),
        mesh=two_devices(),
        in_specs=spec,
        out_specs=spec,
    )
    np.testing.assert_array_equal(jax.jit(joined)(np.arange(2.0)), [0, 2, 1, 2])


FRAME = pd.DataFrame({"a": [0.5, 2.0], "b": [True, False]})


@pytest.mark.parametrize(
    "form",
    [
        FRAME,
        FRAME.convert_dtypes(),
        FRAME.to_numpy(">f4"),
        scipy.sparse.csr_matrix(FRAME.to_numpy(float)).todense(),
    ],
)
def test_data_in_other_forms_reaches_compiled_code_as_its_values(form):
    expected = FRAME.to_numpy("f4")
    double = jax.jit(lambda x: 2 * x)
    double(expected)  # a later call skips JAX's own check of the byte order
    for found in checks.real_array("x", form), checks.arguments(({"x": form},))[0]["x"]:
        np.testing.assert_array_equal(double(found), 2 * expected)
    np.testing.assert_array_equal(distributed.stack_nodes([form])[0][0], expected)


def test_a_sparse_matrix_where_none_is_taken_is_named():
    for check in checks.real_array, checks.data:
        with pytest.raises(TypeError, match=r"x must .* SciPy sparse .* toarray"):
            check("x", scipy.sparse.eye_array(2))


def test_frames_that_would_be_matched_by_position_must_agree():
    turned, square = FRAME[["b", "a"]], FRAME.set_axis(["a", "b"])
    for call in (
        lambda: distributed.stack_nodes([FRAME, turned]),
        lambda: transport.exact_wp(FRAME, turned, p=1),
        lambda: dp.split([1], turned, square, 9),
        lambda: dp.split([1], FRAME, square[::-1], 9),
        lambda: search.sparse_eval(FRAME, 1, key=None, weights=turned.iloc[0]),
    ):
        with pytest.raises(ValueError, match="its labels in the order of"):
            call()
