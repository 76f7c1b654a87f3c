"""Fits of one dataset by other libraries, with the estimates under jaxem's field names.

Each baseline takes the dataset's arrays concatenated by column, and jaxem's initial parameters.
"""

import json
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

Fields = dict[str, ArrayLike]
PythonBaseline = Callable[[np.ndarray, Fields], Fields]


def fit_scipy_t(x: np.ndarray, init: Fields) -> Fields:
    from scipy.stats import t

    df, location, scale = t.fit(x[:, 0], 6, loc=np.median(x), scale=0.8 * x.std())
    return {"location": location, "scale_matrix": scale**2, "df": min(df, 200)}


def fit_sklearn_factor_analysis(x: np.ndarray, init: Fields) -> Fields:
    from sklearn.decomposition import FactorAnalysis

    fit = FactorAnalysis(2, tol=1e-4, svd_method="lapack").fit(x)
    return {"mean": fit.mean_, "loadings": fit.components_.T, "uniquenesses": fit.noise_variance_}


def fit_astroml(x: np.ndarray, init: Fields) -> Fields:
    from astroML.density_estimation import XDGMM

    fit = XDGMM(1, max_iter=500, tol=1e-4).fit(x[:, :2], x[:, 2:, None] * np.eye(2))
    return {"mean": fit.mu, "covariance": fit.V}


def fit_statsmodels_zero_inflated(x: np.ndarray, init: Fields) -> Fields:
    from statsmodels.discrete.count_model import ZeroInflatedPoisson

    initial_params = [0, np.log(x[x > 0].mean())]
    logit, log_rate = (
        ZeroInflatedPoisson(x, np.ones(len(x)))
        .fit(initial_params, disp=0, skip_hessian=True)
        .params
    )
    return {"weights": np.exp([logit, 0]) / (1 + np.exp(logit)), "rate_1": np.exp(log_rate)}


def fit_stepmix(x: np.ndarray, init: Fields) -> Fields:
    from stepmix import StepMix

    options = {"abs_tol": 1e-4 / len(x), "random_state": 0, "progress_bar": 0}
    fit = StepMix(2, measurement="categorical", **options).fit(x.astype(int)).get_parameters()
    return {"weights": fit["weights"], "probabilities": fit["measurement"]["pis"]}


def fit_pomegranate(x: np.ndarray, init: Fields) -> Fields:
    import torch
    from pomegranate import distributions
    from pomegranate.gmm import GeneralMixtureModel

    field_names = tuple(name for name in init if name != "weights")
    distribution_type, attributes = {
        ("rate",): (distributions.Poisson, ["lambdas"]),
        ("p",): (distributions.Bernoulli, ["probs"]),
        ("probabilities",): (distributions.Categorical, ["probs"]),
        ("shape", "rate"): (distributions.Gamma, ["shapes", "rates"]),
    }[field_names]
    torch.set_default_dtype(torch.float64)
    components = [
        distribution_type(*(torch.tensor(init[name][j]) for name in field_names), check_data=False)
        for j in range(2)
    ]
    rows = torch.tensor(x.astype(int) if distribution_type is distributions.Categorical else x)
    fit = GeneralMixtureModel(components, tol=1e-4, check_data=False).fit(rows)
    estimates = (
        [getattr(component, attribute).numpy() for component in components]
        for attribute in attributes
    )
    return {"weights": fit.priors.numpy(), **dict(zip(field_names, estimates, strict=True))}


def time_python_baseline(
    baseline: PythonBaseline, datasets: np.ndarray, init: Fields
) -> tuple[float, list[Fields]]:
    """Return the seconds to fit all `datasets`, and the estimates. A batch runs on one core."""
    from threadpoolctl import threadpool_limits

    warnings.simplefilter("ignore")
    baseline(datasets[0, :300], init)  # Import the library before timing.
    durations: list[float] = []
    with threadpool_limits(1 if len(datasets) > 1 else None):
        while sum(durations) < 1:
            start_time = time.perf_counter()
            fits = [baseline(x, init) for x in datasets]
            durations.append(time.perf_counter() - start_time)
    return min(durations), fits


def time_r_baseline(name: str, datasets: np.ndarray, init: Fields) -> tuple[float, list[Fields]]:
    """Return the seconds and the estimates of the baseline `name` in baselines.R."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory, script = Path(directory_name), Path(__file__).with_name("baselines.R")
        job = {
            "shape": datasets.shape,
            "init": {field: np.asarray(value).tolist() for field, value in init.items()},
        }
        (directory / "job.json").write_text(json.dumps(job))
        datasets.astype(float).tofile(directory / "values.bin")
        subprocess.run(["Rscript", script, name, directory], check=True, stdout=subprocess.DEVNULL)
        result = json.loads((directory / "result.json").read_text())
    return result["seconds"][0], result["fits"]
