"""The recorded path of a fit."""

from typing import NamedTuple

from jaxem.core.params import Layout, Params
from jaxem.core.types import NumpyOrJaxArray


class History(NamedTuple):
    """The path of a fit. Row t is the state after t steps, and rows past the last step are NaN.

    Attributes:
        params: θt, with a leading axis of length steps + 1.
        log_likelihood: (steps + 1,) the log-likelihood of θt.
        q: (steps,) Q(θt+1 | θt), for the plain step from θt. It includes any log prior.
        objective: (steps + 1,) the log-likelihood plus the log prior.
    """

    params: Params
    log_likelihood: NumpyOrJaxArray
    q: NumpyOrJaxArray
    objective: NumpyOrJaxArray


def build_history(
    layout: Layout,
    points: NumpyOrJaxArray,
    objective: NumpyOrJaxArray,
    log_prior: NumpyOrJaxArray,
    q: NumpyOrJaxArray,
    n_steps: NumpyOrJaxArray,
) -> History:
    """Make a `History` from (..., rows, size) `points` and (..., rows) totals in original units."""
    xp = objective.__array_namespace__()
    steps = xp.broadcast_to(xp.arange(objective.shape[-1], dtype=n_steps.dtype), objective.shape)
    is_reached = steps <= n_steps[..., None]
    objective = xp.where(is_reached, objective, xp.nan)
    return History(
        params=layout.unflatten(xp.where(is_reached[..., None], points, xp.nan)),
        log_likelihood=objective - log_prior,
        q=xp.where(steps < n_steps[..., None], q, xp.nan)[..., :-1],
        objective=objective,
    )
