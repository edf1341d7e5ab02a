import equinox as eqx
import pytest

from jaxopt_suite import io
from tests.io.samples import IRP
from tests.support import data_path


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "instance.dat").write_text(text)
        return io.read_irp(tmp_path / "instance.dat", **options)

    return read


def test_every_field_is_read(read):
    instance = read(IRP)
    assert (instance.num_days, instance.capacity, instance.max_vehicles) == (
        3,
        60,
        None,
    )
    assert (instance.supplier_level, instance.production) == (200, 45)
    assert instance.supplier_holding_cost == 0.3
    assert instance.coordinates.tolist() == [[0, 0], [30, 40], [-1.5, 2], [10, 10]]
    assert instance.distances[0].tolist() == [0, 50, 3, 14]
    assert instance.initial_level.tolist() == [0, 20, 15, 40]
    assert instance.max_level.tolist() == [0, 30, 30, 60]
    assert instance.demands.tolist() == [0, 10, 15, 20]
    assert instance.holding_cost.tolist() == [0, 0.23, 0.1, 0.45]
    assert read(IRP, rounding="none").distances[0, 2] == 2.5
    assert read(IRP.replace("4 3 60", "4 3 60 2")).max_vehicles == 2


def test_ids_from_0_in_any_order_and_no_last_line_end_read_the_same(read):
    header, *lines = IRP.splitlines()
    lines = [f"{index}{line[1:]}" for index, line in enumerate(lines)]
    assert eqx.tree_equal(read("\n".join([header, lines[0], *lines[:0:-1]])), read(IRP))


def test_a_minimum_level_gives_a_warning(read):
    with pytest.warns(UserWarning, match="ignores the minimum levels"):
        read(IRP.replace("30 0 10", "30 5 10"))


@pytest.mark.parametrize(
    ("name", "customers", "days", "capacity"),
    [
        ("high_h3_abs1n5_1", 5, 3, 144),
        ("high_h6_abs1n10_1", 10, 6, 435),
        ("low_h6_abs2n30_2", 30, 6, 845),
        ("high_h3_abs3n50_2", 50, 3, 1278),
        ("low_h6_abs5n100_4", 100, 6, 2157),
    ],
)
def test_the_public_instances(name, customers, days, capacity):
    instance = io.read_irp(data_path(f"irp/{name}.dat"))
    assert instance.distances.shape == (customers + 1, customers + 1)
    assert (instance.num_days, instance.capacity) == (days, capacity)
    # The set was built so.
    assert instance.production == instance.demands.sum()
    assert (instance.initial_level == instance.max_level - instance.demands).all()
