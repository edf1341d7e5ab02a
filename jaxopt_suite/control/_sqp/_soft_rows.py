"""Rows that the user lets a solution violate, at a price for each unit.

Such a row's penalty in the QP is its price, and never rises. While its multiplier is
below the price it is an ordinary constraint. At the price, a violated row is a smooth
term of the objective, and the tests of a minimum see it so.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxopt_suite.control._sqp._model import Model
from jaxopt_suite.control._sqp._optimality import Point


def with_prices(model: Model, price: Array) -> Model:
    """Returns the model with a price for each row: inf is hard, and 0 frees a row."""
    return model._replace(
        lower=jnp.where(price == 0, -jnp.inf, model.lower),
        upper=jnp.where(price == 0, jnp.inf, model.upper),
        price=price,
        stated=(model.lower, model.upper),
    )


def into_objective(model: Model, rows: Array) -> Model:
    """Returns the model in which the price of these rows is a part of f."""

    def evaluate(x: Array) -> tuple[Array, Array]:
        value, c = model.evaluate(x)
        return value + model.cost_of(jnp.where(rows, model.violation(c), 0)), c

    return model._replace(
        evaluate=evaluate,
        lower=jnp.where(rows, -jnp.inf, model.lower),
        upper=jnp.where(rows, jnp.inf, model.upper),
    )


def smooth_view(model: Model, point: Point) -> tuple[Model, Point]:
    """Returns the problem without the rows that are paid for, and the point in it.

    Where hard rows conflict, no soft one has a part in that, and all are left out.
    """
    if model.price is None:
        return model, point
    rows = jnp.where(point.relaxed.any(), model.priced, point.paid != 0)
    y, quadratic = jnp.where(rows, point.y, 0), point.quadratic
    gradient = quadratic.gradient + quadratic.vjp(y)
    return into_objective(model, rows), point._replace(
        y=point.y - y,
        value=point.value + model.cost_of(rows * model.violation(point.c)),
        quadratic=dataclasses.replace(quadratic, gradient=gradient),
        active=point.active & ~rows,
        violation=jnp.where(rows, 0, point.violation),
    )
