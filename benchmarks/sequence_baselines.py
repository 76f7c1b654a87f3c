"""Fits of sequences and groups by other libraries.

Each function imports its own library, so that it can run in an isolated subprocess. Estimates use
jaxem's field names, and those in a `Timing` have a leading dataset axis.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.baselines import Fields
from benchmarks.harness import CORE_COUNT, Timing, time_calls

if TYPE_CHECKING:
    from dynamax.ssm import SSM
    from jax import Array

DynamaxPytree = Any  # Parameters, properties or M-step state, whose types differ by model.


def fit_hmmlearn(x: np.ndarray, init: Fields, step_count: int) -> Fields:
    from hmmlearn.hmm import GaussianHMM

    options = {"init_params": "", "covars_prior": 0, "tol": -np.inf, "implementation": "scaling"}
    model = GaussianHMM(len(init["initial"]), "diag", n_iter=step_count, **options)
    model.startprob_, model.transmat_, model.means_, model.covars_ = map(np.array, init.values())
    model.fit(x)
    estimates = model.startprob_, model.transmat_, model.means_, model.covars_[..., 0]
    return dict(zip(init, estimates, strict=True))


def _time_dynamax(
    model: SSM,
    initialization: tuple[DynamaxPytree, DynamaxPytree],
    values: np.ndarray,
    step_count: int,
    convert_params: Callable[[DynamaxPytree], Fields],
    from_numpy: bool = False,
) -> Timing[Fields]:
    """Time dynamax's E and M steps under jit(vmap).

    Returns the faster of two configurations: a single batch, or one chunk and thread per CPU core.
    """
    from concurrent.futures import ThreadPoolExecutor

    import jax

    params, properties = initialization

    def fit_dataset(x: Array) -> Fields:
        def em_step(carry: DynamaxPytree, _: None) -> tuple[DynamaxPytree, None]:
            stats, _ = jax.vmap(model.e_step, (None, 0))(carry[0], x[None])
            return model.m_step(carry[0], properties, stats, carry[1]), None

        state = params, model.initialize_m_step_state(params, properties)
        return convert_params(jax.lax.scan(em_step, state, length=step_count)[0][0])

    compiled, executor = jax.jit(jax.vmap(fit_dataset)), ThreadPoolExecutor(CORE_COUNT)

    def time_in_chunks(chunk_count: int) -> Timing[Fields]:
        chunks = np.split(values, chunk_count)
        chunks = chunks if from_numpy else jax.device_put(chunks)
        timing = time_calls(
            lambda: list(executor.map(lambda x: jax.device_get(compiled(x)), chunks)), 2
        )
        return timing._replace(result=jax.tree.map(lambda *x: np.concatenate(x), *timing.result))

    chunk_counts = (1, CORE_COUNT) if jax.default_backend() == "cpu" else (1,)
    return min(
        (time_in_chunks(n) for n in chunk_counts if len(values) % n == 0),
        key=lambda timing: timing.warm_seconds,
    )


def _configure_jax() -> None:
    """Enable float64, and add spare threads so that batched LAPACK calls cannot deadlock."""
    os.environ["PJRT_NPROC"] = str(2 * CORE_COUNT + 2)
    import jax

    jax.config.update("jax_enable_x64", True)


def time_dynamax_hmm(
    values: np.ndarray, init: Fields, step_count: int, from_numpy: bool = False
) -> Timing[Fields]:
    """Time DiagonalGaussianHMM with nearly flat priors."""
    _configure_jax()
    import jax.numpy as jnp
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    flat_priors = {
        "initial_probs_concentration": 1 + 1e-12,
        "transition_matrix_concentration": 1 + 1e-12,
    }
    flat_priors |= {"emission_prior_mean_concentration": 1e-12, "emission_prior_scale": 1e-12}
    model = DiagonalGaussianHMM(
        len(init["initial"]), 1, emission_prior_concentration=1e-12, **flat_priors
    )
    initial, transition, mean, variance = map(jnp.asarray, init.values())
    initialization = model.initialize(
        initial_probs=initial,
        transition_matrix=transition,
        emission_means=mean,
        emission_scale_diags=variance**0.5,
    )

    def convert_params(params: DynamaxPytree) -> Fields:
        estimates = (
            params.initial.probs,
            params.transitions.transition_matrix,
            params.emissions.means,
        )
        return dict(zip(init, (*estimates, params.emissions.scale_diags**2), strict=True))

    return _time_dynamax(model, initialization, values, step_count, convert_params, from_numpy)


def time_dynamax_ssm(values: np.ndarray, init: Fields, step_count: int) -> Timing[Fields]:
    _configure_jax()
    import jax.numpy as jnp
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    observation_dim, state_dim = np.shape(init["observation_matrix"])
    model = LinearGaussianSSM(
        state_dim, observation_dim, has_dynamics_bias=False, has_emissions_bias=False
    )
    names = ["initial_mean", "initial_covariance", "dynamics_weights", "dynamics_covariance"]
    names += ["emission_weights", "emission_covariance"]
    initialization = model.initialize(
        **dict(zip(names, map(jnp.asarray, init.values()), strict=True))
    )

    def convert_params(params: DynamaxPytree) -> Fields:
        estimates = (
            *params.initial,
            params.dynamics.weights,
            params.dynamics.cov,
            params.emissions.weights,
            params.emissions.cov,
        )
        return dict(zip(init, estimates, strict=True))

    return _time_dynamax(model, initialization, values, step_count, convert_params)


def time_simdkalman(values: np.ndarray, init: Fields, step_count: int) -> Timing[Fields]:
    """Time simdkalman, which estimates the noise covariances and initial states of a batch.

    It runs on one core, so its warm time is divided by CORE_COUNT.
    """
    from simdkalman import KalmanFilter

    m, v, a, q, c, r = map(np.array, init.values())
    initial_state = [np.stack([x] * len(values)) for x in (m[:, None], v)]
    timing = time_calls(
        lambda: KalmanFilter(a, q, c, r).em(values[..., 0], step_count, *initial_state), 2
    )
    covariances = timing.result.process_noise, timing.result.observation_noise
    estimates = dict(
        zip(("transition_covariance", "observation_covariance"), covariances, strict=True)
    )
    return Timing(timing.cold_seconds, timing.warm_seconds / CORE_COUNT, estimates)


def fit_statsmodels_local_level(x: np.ndarray, init: Fields) -> Fields:
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    model = UnobservedComponents(x, "local level", loglikelihood_burn=0)
    model.ssm.initialize_known(np.array(init["initial_mean"]), np.array(init["initial_covariance"]))
    noise_variance, level_variance = np.maximum(
        model.fit([1, 1], disp=False, return_params=True), 1e-300
    )
    return {
        "transition_covariance": [[level_variance]],
        "observation_covariance": [[noise_variance]],
    }


def fit_statsmodels_mixed_model(dataset: np.ndarray, init: Fields) -> Fields:
    from statsmodels.regression.mixed_linear_model import MixedLM

    warnings.simplefilter("ignore")  # Importing statsmodels enables its warnings again.
    y, x, groups, _ = dataset.T
    design = np.column_stack([np.ones_like(x), x])
    fit = MixedLM(y, design, groups, design).fit(reml=False)
    return {"beta": fit.fe_params, "random_covariance": fit.cov_re, "residual_variance": fit.scale}
