VRP = """\
NAME : tiny
COMMENT : (Made up: THEREOF, a DEMAND_SECTION follows)
TYPE : CVRP
DIMENSION : 4
EDGE_WEIGHT_TYPE : EUC_2D
CAPACITY : 30
DISTANCE : 200.5
NODE_COORD_SECTION
1 0 0
2 30 40
3 -1.5 2
4 10 10
DEMAND_SECTION
1 0
2 10
3 12
4 25
DEPOT_SECTION
1
-1
EOF
"""

IRP = """\
4 3 60
1 0.0 0.0 200 45 0.30
2 30.0 40.0 20 30 0 10 0.23
3 -1.5 2.0 15 30 0 15 0.10
4 10.0 10.0 40 60 0 20 0.45
"""

SOLOMON = """\
tiny

VEHICLE
NUMBER     CAPACITY
  3         30

CUSTOMER
CUST NO.  XCOORD.   YCOORD.    DEMAND   READY TIME  DUE DATE   SERVICE   TIME

    0      0         0          0          0       230          0
    1      30       40         10         60        70         10
    2      -1.5      2         12          0        20         10
    3      10       10         25         15        99.5       10
"""
