"""For every family, two components that differ in one parameter only."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

import jaxem
from jaxem import Data

ROW_COUNT = 300
_TRANSITION = [[0.95, 0.05], [0.1, 0.9]]


class Case(NamedTuple):
    """A family, the fields of one component, and the other component's value of each in turn."""

    family: jaxem.Family
    first: Mapping[str, ArrayLike]
    second: Mapping[str, ArrayLike]


_IDENTITY, _WIDE = np.eye(2), [[16, 8], [8, 9]]
CASES = {
    "Gaussian": Case(
        jaxem.Gaussian(),
        {"mean": [0, 0], "covariance": _IDENTITY},
        {"mean": [3, 1], "covariance": _WIDE},
    ),
    "StudentT": Case(
        jaxem.StudentT(),
        {"location": [0, 0], "scale_matrix": _IDENTITY, "df": 30},
        {"location": [4, 1], "scale_matrix": _WIDE, "df": 2},
    ),
    "FactorAnalysis": Case(
        jaxem.FactorAnalysis(1),
        {"mean": [0] * 4, "loadings": [[2]] * 4, "uniquenesses": [1] * 4},
        {"mean": [3, -3, 0, 0], "loadings": [[2], [-2], [2], [-2]], "uniquenesses": [9] * 4},
    ),
    "Regression": Case(
        jaxem.Regression(), {"beta": [0, 2], "sigma": 1}, {"beta": [0, -2], "sigma": 5}
    ),
    "Gamma": Case(jaxem.Gamma(), {"shape": [2], "rate": [1]}, {"shape": [10], "rate": [8]}),
    "Poisson": Case(jaxem.Poisson(), {"rate": [2]}, {"rate": [7]}),
    "NegativeBinomial": Case(
        jaxem.NegativeBinomial(), {"rate": [10], "size": [30]}, {"rate": [40], "size": [0.7]}
    ),
    "Binomial": Case(jaxem.Binomial(12), {"p": [0.2]}, {"p": [0.6]}),
    "Categorical": Case(
        jaxem.Categorical(3),
        {"probabilities": [[0.7, 0.2, 0.1]] * 4},
        {"probabilities": [[0.1, 0.3, 0.6]] * 4},
    ),
}


def simulate_batch(
    case: Case, model_type: type[jaxem.Model], field_name: str, dataset_count: int
) -> tuple[jaxem.Model, jaxem.Params, Data]:
    """Return a mixture or a chain whose components differ in `field_name`, and its datasets."""
    model = model_type(case.family, 2)
    fields = {"weights": [0.6, 0.4]}
    if model_type is jaxem.HiddenMarkov:
        fields = {"initial": [0.5, 0.5], "transition": _TRANSITION}
    for name, value in case.first.items():
        fields[name] = [value, case.second[name] if name == field_name else value]
    params = model.Params(**{name: np.array(x, float) for name, x in fields.items()})
    arrays = {}
    if "covariates" in model.requires:
        arrays["covariates"] = np.random.default_rng(0).normal(size=(dataset_count, ROW_COUNT, 1))

    def sample_dataset(
        key: jax.Array, params: jaxem.Params, arrays: dict[str, jax.Array]
    ) -> jax.Array:
        return model.sample(key, params, ROW_COUNT, **arrays)

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), dataset_count)
        values = jax.jit(jax.vmap(sample_dataset, (0, None, 0)))(keys, params, arrays)
    return model, params, Data(np.asarray(values), **arrays)
