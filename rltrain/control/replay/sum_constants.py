"""What `sum_tree.py` and its compiled loops share. The loops import Numba, which is slow to load."""

FAN = 16
"""The children of each node."""
SMALLEST, LARGEST = 1e-150, 1e150
"""Of a mass that is not 0. Between them, no sum overflows and no share of one underflows."""
