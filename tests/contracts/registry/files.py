from jaxopt_suite import io
from tests.contracts.cases import Reader
from tests.io.samples import IRP, VRP

EXEMPT = {
    "io.InventoryInstance": "a result type",
    "io.RoutingInstance": "a result type",
    "io.read_solomon": "the format has no count to show a cut; tests/io has the rest",
    "io.write_solution": "writes on the host",
    "plot.cost_distribution": "draws on the host",
    "plot.routes": "draws on the host",
    "plot.stock_levels": "draws on the host",
}

CASES = [
    Reader(
        name="io.read_irp",
        fn=io.read_irp,
        text=IRP,
        damaged={
            "limit is 20001": IRP.replace("4 3 60", "4000000000 3 60"),
            "limit is 10000": IRP.replace("4 3 60", "4 3e9 60"),
            "says 5 nodes, but 4 lines": IRP.replace("4 3 60", "5 3 60"),
            "days must be a whole number": IRP.replace("4 3 60", "4 2.5 60"),
            "line 3 must hold 8 numbers": IRP.replace("0.23", "0,23"),
            "line 2 must hold 6 numbers": IRP.replace(" 0.30", ""),
            "line 4, the demand is negative": IRP.replace("0 15 0.10", "0 -15 0.10"),
            "too large": IRP.replace("30.0", "1e999"),
            "lack 3": IRP.replace("3 -1.5", "2 -1.5"),
            "node 4 is above its maximum": IRP.replace("40 60", "61 60"),
            "line 1 must hold 3 numbers": VRP,
        },
    ),
    Reader(
        name="io.read_vrplib",
        fn=io.read_vrplib,
        text=VRP,
        damaged={
            "limit is 20001": VRP.replace("DIMENSION : 4", "DIMENSION : 4000000000"),
            "has 4 lines, but DIMENSION is 5": VRP.replace("N : 4", "N : 5"),
            "has no CAPACITY": VRP.replace("CAPACITY : 30\n", ""),
            "CAPACITY must be a number": VRP.replace(": 30", ": many"),
            "second value": VRP.replace("EOF", "CAPACITY : 31"),
            "lacks 3": VRP.replace("3 12\n", "2 12\n"),
            "negative at node 3": VRP.replace("3 12\n", "3 -12\n"),
            "NODE_COORD_SECTION must hold numbers": VRP.replace("2 30 40", "2 30,5 40"),
            "too large": VRP.replace("2 30 40", "2 1e999 40"),
            "EDGE_WEIGHT_TYPE must be one of": VRP.replace("EUC_2D", "XRAY1"),
            "one of the nodes": VRP.replace("1\n-1", "1\n2\n-1"),
            "after EOF": VRP + VRP,
        },
    ),
]
