import equinox as eqx
import numpy as np
import pytest
import vrplib

from jaxopt_suite import io
from tests.contracts.test_files import SAVINGS
from tests.io.samples import SOLOMON, VRP

DISTANCES = np.array([[0, 50, 3, 14], [50, 0, 49, 36], [3, 49, 0, 14], [14, 36, 14, 0]])


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "a.vrp").write_text(text)
        return io.read_vrplib(tmp_path / "a.vrp", **options)

    return read


def explicit(layout, numbers):
    start, end = VRP.index("NODE_COORD"), VRP.index("\nDEMAND_SECTION")
    rows = "\n".join(" ".join(map(str, row)) for row in np.array_split(numbers, 4))
    weights = f"EDGE_WEIGHT_FORMAT: {layout}\nEDGE_WEIGHT_SECTION\n{rows}"
    return (VRP[:start] + weights + VRP[end:]).replace("EUC_2D", "EXPLICIT")


def test_fields(read):
    instance = read(VRP)
    np.testing.assert_array_equal(instance.distances, DISTANCES)  # 2.5 rounds up
    assert instance.demands.tolist() == [0, 10, 12, 25]
    assert instance.coordinates[2].tolist() == [-1.5, 2]
    assert (instance.name, instance.capacity, instance.max_duration) == (
        "tiny",
        30,
        200.5,
    )
    assert (instance.service_time, instance.max_vehicles) == (0, None)
    assert read(VRP, rounding="none").distances[0, 2] == 2.5
    assert read(VRP.replace("EUC", "CEIL")).distances[0, 3] == 15
    assert read(VRP.replace("TYPE : CVRP", "VEHICLES : 2")).max_vehicles == 2


@pytest.mark.parametrize(
    ("layout", "numbers"),
    [
        ("LOWER_ROW", [50, 3, 49, 14, 36, 14]),
        ("UPPER_ROW", [50, 3, 14, 49, 36, 14]),
        ("LOWER_DIAG_ROW", [0, 50, 0, 3, 49, 0, 14, 36, 14, 0]),
        ("UPPER_DIAG_ROW", [0, 50, 3, 14, 0, 49, 36, 0, 14, 0]),
        ("UPPER_COL", [50, 3, 49, 14, 36, 14]),
        ("LOWER_COL", [50, 3, 14, 49, 36, 14]),
        ("UPPER_DIAG_COL", [0, 50, 0, 3, 49, 0, 14, 36, 14, 0]),
        ("LOWER_DIAG_COL", [0, 50, 3, 14, 0, 49, 36, 0, 14, 0]),
    ],
)
def test_triangles(read, layout, numbers):
    instance = read(explicit(layout, numbers))
    np.testing.assert_array_equal(instance.distances, DISTANCES)
    assert instance.coordinates is None
    with pytest.raises(ValueError, match=f"has {len(numbers) - 1} numbers.*needs"):
        read(explicit(layout, numbers[1:]))


def test_a_full_matrix_keeps_its_asymmetry_and_fractions(read):
    matrix = np.arange(16).reshape(4, 4) / 4
    np.testing.assert_array_equal(
        read(explicit("FULL_MATRIX", matrix.ravel())).distances, matrix
    )


def test_lines_are_matched_by_their_node_numbers(read):
    assert eqx.tree_equal(read(VRP.replace("2 10\n3 12\n", "3 12\n2 10\n")), read(VRP))


def test_the_depot_moves_to_the_front(read):
    service = "SERVICE_TIME_SECTION\n1 1\n2 2\n3 0\n4 4\nDEPOT_SECTION\n3"
    with pytest.warns(UserWarning, match="the depot has a demand"):
        instance = read(VRP.replace("DEPOT_SECTION\n1", service))
    order = [2, 0, 1, 3]
    np.testing.assert_array_equal(instance.distances, DISTANCES[order][:, order])
    assert instance.demands.tolist() == [12, 0, 10, 25]
    assert instance.service_time.tolist() == [0, 1, 2, 4]


def test_distances_far_from_the_origin_are_exact(read):
    text = VRP.replace("1 0 0", "1 1000000000.5 0").replace(
        "2 30 40", "2 1000000003.5 4"
    )
    assert read(text, rounding="none").distances[0, 1] == 5


def test_what_would_change_the_answer_unseen_warns(read):
    with pytest.warns(UserWarning, match="ignores BACKHAUL_SECTION"):
        read(VRP.replace("DEPOT_SECTION", "BACKHAUL_SECTION\n1 9\nDEPOT_SECTION"))
    unit_square = (
        VRP.replace("30 40", ".3 .4").replace("-1.5 2", "1 0").replace("10 10", "1 1")
    )
    with pytest.warns(UserWarning, match="rounding='none'"):
        read(unit_square)


@pytest.mark.parametrize(
    ("kind", "points", "expected"),
    [
        ("EXACT_2D", ("0 0", "1.5 2"), 2.5),
        ("FLOOR_2D", ("0 0", "3 4.9"), 5),
        ("MAN_2D", ("0 0", "3.3 -4.3"), 8),
        ("MAX_2D", ("0 0", "3 -4.5"), 5),
        ("EUC_3D", ("0 0 0", "2 3 6"), 7),
        ("MAN_3D", ("0 0 0", "2 3 6"), 11),
        ("MAX_3D", ("0 0 0", "2 3 6"), 6),
        ("ATT", ("0 0", "30 40"), 16),  # 15.8
        ("ATT", ("0 0", "30 10"), 10),
        ("GEO", ("0.0 -0.30", "0.0 0.30"), 112),  # a degree of the equator
        ("GEO", ("60.0 0", "60.0 180"), 6680),  # over the pole
    ],
)
def test_weight_types_in_a_tsp(read, kind, points, expected):
    header = f"TYPE: TSP\nDIMENSION: 2\nEDGE_WEIGHT_TYPE: {kind}\n"
    instance = read(header + "NODE_COORD_SECTION\n1 {}\n2 {}\n".format(*points))
    assert instance.distances.tolist() == [[0, expected], [expected, 0]]
    assert (instance.demands.tolist(), instance.max_vehicles) == ([0, 0], 1)


def test_time_windows_and_the_fleet(read):
    more = "VEHICLES_FIXED_COST_SECTION\n1 7\n2 7\nVEHICLES_MAX_DURATION: 99\n"
    more += "TIME_WINDOW_SECTION\n2 5 6\n1 0 90\n3 0 8\n4 1 2\nEOF"
    with pytest.warns(UserWarning, match="DISTANCE is read as a limit on the duration"):
        problem = read(VRP.replace("EOF\n", more)).problem
    assert problem["time_windows"].tolist() == [[0, 90], [5, 6], [0, 8], [1, 2]]
    assert (problem["fixed_cost"], problem["max_duration"]) == (7, 99)
    for old, new, cause in ("2 7", "2 8", "the same"), ("5 6", "6 5", "at node 2"):
        with pytest.raises(ValueError, match=cause):
            read(VRP.replace("EOF\n", more.replace(old, new)))


def test_solomon_s_format(tmp_path):
    def read(content, **options):
        (tmp_path / "a.txt").write_bytes(content)
        return io.read_solomon(tmp_path / "a.txt", **options)

    text = SOLOMON.encode()
    instance = read(text)
    assert (instance.name, instance.capacity, instance.max_vehicles) == ("tiny", 30, 3)
    assert instance.demands.tolist() == [0, 10, 12, 25]
    assert instance.time_windows[2:].tolist() == [[0, 20], [15, 99.5]]
    assert instance.service_time.tolist() == [0, 10, 10, 10]
    assert instance.distances[0, 2] == 2.5
    assert read(text, rounding="dimacs").distances[0, 3] == 14.1
    for saving in (*SAVINGS.values(), lambda x: x.strip().encode()):
        assert eqx.tree_equal(read(saving(SOLOMON)), instance)
    for damaged, cause in {
        text[:-2]: "cut short",
        text[:-12]: "must hold 7 numbers",
        text[:40]: "six lines",
        text.replace(b"-1.5", b"-1,5"): "must hold numbers",
        text.replace(b"    2 ", b"    1 "): "lacks 3",
        VRP.encode(): "six lines",
    }.items():
        with pytest.raises(ValueError, match=f"a.txt.*{cause}"):
            read(damaged)


def test_a_solution_is_written_whole_or_not_at_all(tmp_path):
    path = tmp_path / "a.sol"
    io.write_solution(path, [np.array([2, 1]), [], [3]], cost=np.float32(8.1))
    for routes in [], [[0, 1]], [[1], [1]], [1, 2]:
        with pytest.raises(ValueError, match="routes must"):
            io.write_solution(path, routes)
    assert vrplib.read_solution(path) == {"routes": [[2, 1], [3]], "cost": 8.1}


def test_an_open_route_returns_for_free_and_another_type_warns(read):
    closed, free = read(VRP), read(VRP.replace("CVRP", "OVRP (a remark)"))
    np.testing.assert_array_equal(free.distances[:, 1:], closed.distances[:, 1:])
    assert not free.distances[:, 0].any()
    with pytest.warns(UserWarning, match="TYPE PDPTW"):
        read(VRP.replace("CVRP", "PDPTW"))
