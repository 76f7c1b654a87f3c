"""Example datasets."""

from importlib.resources import files
from typing import NamedTuple

import numpy as np

__all__ = ["Simulated", "faithful", "make_batch"]


def faithful() -> np.ndarray:
    """Load 272 eruptions of the Old Faithful geyser.

    The data are from Azzalini and Bowman (1990) and Härdle (1991), as distributed in R's `datasets`
    package.

    Returns:
        A (272, 2) array: each eruption's duration and the waiting time to the next, in minutes.
    """
    with files(__name__).joinpath("faithful.csv").open() as file:
        return np.loadtxt(file, delimiter=",", skiprows=1)


class Simulated(NamedTuple):
    """The result of `make_batch`.

    Attributes:
        values: (datasets, rows, columns) observations.
        truth: the fields of the `GaussianMixture` that generated each dataset.
        start: fields near `truth`, for the `init` option.
    """

    values: np.ndarray
    truth: dict[str, np.ndarray]
    start: dict[str, np.ndarray]


def make_batch(
    datasets: int, rows: int, columns: int, k: int, *, separation: float = 3.0, seed: int = 0
) -> Simulated:
    """Simulate datasets from random Gaussian mixtures.

    The means are N(0, separation²), each covariance's factor is I + N(0, 0.42² / columns), and the
    weights are Dirichlet(8). The start has the true means plus N(0, 0.5²), covariances 2I and
    equal weights.

    Args:
        datasets: the number of datasets.
        rows: the number of rows in each.
        columns: the number of columns.
        k: the number of components.
        separation: the standard deviation of the means. At 1.5 the components overlap heavily.
        seed: the seed of all draws.

    Returns:
        The (datasets, rows, columns) values, the true parameters and the start.
    """
    rng = np.random.default_rng(seed)
    means = rng.normal(0, separation, (datasets, k, columns))
    factors = np.eye(columns) + rng.normal(0, 0.42 / columns**0.5, (datasets, k, columns, columns))
    weights = rng.dirichlet(np.full(k, 8), datasets)
    labels = (rng.random((datasets, rows, 1)) > weights.cumsum(-1)[:, None, :-1]).sum(-1)
    values = rng.normal(size=(datasets, rows, columns))
    for j in range(k):
        component_values = values @ factors[:, j].mT + means[:, j, None]
        values = np.where(labels[..., None] == j, component_values, values)
    return Simulated(
        values,
        truth={"weights": weights, "means": means, "covariances": factors @ factors.mT},
        start={
            "weights": np.full(k, 1 / k),
            "means": means + rng.normal(0, 0.5, means.shape),
            "covariances": np.tile(2 * np.eye(columns), (k, 1, 1)),
        },
    )
