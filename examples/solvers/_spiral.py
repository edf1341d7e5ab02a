"""A game on which plain regret matching takes exponentially long."""

import numpy as np


def spiral_game(size: int) -> np.ndarray:
    """Returns the payoff that two players share, for an even number of actions.

    Its entries 1 to `2 * size - 1` wind inwards. Two players who start on action 0
    climb them one by one, and each next action has first to pay off the negative regret
    that it gathered. RM+ forgets that debt. For size 4 it is::

        1 0 0 0
        0 5 0 4
        0 6 7 0
        2 0 0 3
    """
    table = np.zeros((size, size))
    for low in range(size // 2):
        high = size - 1 - low
        corners = [(low, low), (high, low), (high, high), (low + 1, high)]
        for turn, corner in enumerate(corners[: 3 if low + 1 == high else 4], 1):
            table[corner] = 4 * low + turn
    return table
