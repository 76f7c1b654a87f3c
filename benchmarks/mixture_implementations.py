"""Timed Gaussian mixture fits in jaxem and in each baseline library.

Each function imports its own library, so that it can run in an isolated subprocess. The result of
each `Timing` is the log-likelihood of every dataset at the parameters that the library returned.
"""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.harness import CORE_COUNT, Timing, time_calls

if TYPE_CHECKING:
    from jax import Array
    from sklearn.mixture import GaussianMixture as SklearnMixture

InitialParams = dict[str, np.ndarray]

STEP_COUNT = 20
MIN_TIMING_SECONDS = 2.0  # The minimum total duration of a baseline's warm calls.
MAX_SCORED_DATASETS: int | None = None  # The number whose log-likelihoods are returned.
VECTOR_WIDTHS: tuple[int, ...] = (256, 512)  # In bits. A JAX baseline uses the fastest.


def _compute_log_likelihoods(
    values: np.ndarray, weights: ArrayLike, means: ArrayLike, covariances: ArrayLike
) -> np.ndarray:
    """Evaluate any library's parameters with the same float64 code."""
    weights, means, covariances = (np.asarray(x, float) for x in (weights, means, covariances))
    log_densities = np.full(values.shape[:2], -np.inf)
    for j in range(weights.shape[1]):
        is_definite = np.linalg.eigvalsh(np.nan_to_num(covariances[:, j]))[:, :1, None] > 1e-12
        cholesky_factor = np.linalg.cholesky(
            np.where(is_definite, covariances[:, j], np.eye(values.shape[2]))
        )
        whitened = (values - means[:, j, None]) @ np.linalg.inv(cholesky_factor).mT
        log_normalizer = np.log(np.linalg.diagonal(cholesky_factor) * np.sqrt(2 * np.pi)).sum(-1)
        offset = np.log(weights[:, j]) - log_normalizer
        log_densities = np.logaddexp(log_densities, offset[:, None] - (whitened**2).sum(-1) / 2)
    return log_densities.sum(-1)


def _score_result(timing: Timing, values: np.ndarray) -> Timing[np.ndarray]:
    """Replace the parameters in `timing.result` by their log-likelihoods on `values`."""
    arrays = [np.asarray(array)[:MAX_SCORED_DATASETS] for array in (values, *timing.result)]
    parts = (np.array_split(array, min(CORE_COUNT, len(array))) for array in arrays)
    with ThreadPoolExecutor(CORE_COUNT) as executor:
        log_likelihoods = list(executor.map(_compute_log_likelihoods, *parts))
    return timing._replace(result=np.concatenate(log_likelihoods))


def _broadcast_params(init: InitialParams) -> list[np.ndarray]:
    """Return the weights, means and covariances, each with a leading dataset axis."""
    batch_size = len(init["means"])
    weights, covariances = (
        np.stack([init[name]] * batch_size) for name in ("weights", "covariances")
    )
    return [weights, init["means"], covariances]


def time_jaxem_fit(values: np.ndarray, k: int, options: dict[str, object]) -> Timing[np.ndarray]:
    import jaxem

    def run_fit() -> Iterable[np.ndarray]:
        return (
            jaxem.fit_batch(jaxem.GaussianMixture(k), values, **options).params.as_dict().values()
        )

    return _score_result(time_calls(run_fit), values)


def time_jaxem_steps(values: np.ndarray, init: InitialParams) -> Timing[np.ndarray]:
    options = {"init": init, "tol": 0, "max_steps": STEP_COUNT, "accelerator": None}
    return time_jaxem_fit(values, len(init["weights"]), options)


def _time_sklearn(
    values: np.ndarray, make_estimator: Callable[[int], SklearnMixture]
) -> Timing[np.ndarray]:
    """Time scikit-learn. A batch runs on one core, and its time is divided by CORE_COUNT."""
    from threadpoolctl import threadpool_limits

    def run_fits() -> Iterable[tuple[np.ndarray, ...]]:
        fits = [make_estimator(i).fit(x) for i, x in enumerate(values)]
        return zip(*((fit.weights_, fit.means_, fit.covariances_) for fit in fits), strict=True)

    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        timing = time_calls(run_fits, MIN_TIMING_SECONDS)
    if len(values) > 1:
        timing = timing._replace(warm_seconds=timing.warm_seconds / CORE_COUNT)
    else:
        timing = min(
            timing,
            time_calls(run_fits, MIN_TIMING_SECONDS),
            key=lambda candidate: candidate.warm_seconds,
        )
    return _score_result(timing, values)


def time_sklearn_defaults(values: np.ndarray, k: int) -> Timing[np.ndarray]:
    from sklearn.mixture import GaussianMixture

    return _time_sklearn(values, lambda i: GaussianMixture(k, random_state=0))


def time_sklearn_steps(values: np.ndarray, init: InitialParams) -> Timing[np.ndarray]:
    from sklearn.mixture import GaussianMixture

    weights, precisions = init["weights"], np.linalg.inv(init["covariances"])
    options = {"tol": 0, "max_iter": STEP_COUNT, "reg_covar": 0, "init_params": "random_from_data"}
    options |= {"weights_init": weights, "precisions_init": precisions}
    return _time_sklearn(
        values, lambda i: GaussianMixture(len(weights), means_init=init["means"][i], **options)
    )


def _time_vmapped(
    fit_dataset: Callable[..., object],
    values: np.ndarray,
    init: InitialParams,
    from_numpy: bool = False,
) -> Timing:
    """Time jit(vmap(fit_dataset)) with the fastest of VECTOR_WIDTHS.

    Its input and its output stay on the device, unless `from_numpy` is set.
    """
    import jax

    arguments = [values, *_broadcast_params(init)]
    arguments = arguments if from_numpy else jax.device_put(arguments)
    finish = jax.device_get if from_numpy else jax.block_until_ready

    def time_with_width(bits: int) -> Timing:
        start_time = time.perf_counter()
        with jax.default_matmul_precision("highest"):
            lowered = jax.jit(jax.vmap(fit_dataset)).lower(*arguments)
        compiled = lowered.compile({"xla_cpu_prefer_vector_width": bits})
        compile_seconds = time.perf_counter() - start_time
        timing = time_calls(lambda: finish(compiled(*arguments)), MIN_TIMING_SECONDS, is_warm=True)
        return timing._replace(cold_seconds=compile_seconds + timing.warm_seconds)

    return min(map(time_with_width, VECTOR_WIDTHS), key=lambda timing: timing.warm_seconds)


def time_gmmx_steps(
    values: np.ndarray, init: InitialParams, from_numpy: bool = False
) -> Timing[np.ndarray]:
    """Time gmmx in float32, the only precision that it supports."""
    # Batched LAPACK calls can deadlock jaxlib unless the thread pool has spare threads.
    os.environ["PJRT_NPROC"] = str(CORE_COUNT + 2)
    from gmmx import EMFitter, GaussianMixtureModelJax

    def fit_dataset(x: Array, weights: Array, means: Array, covariances: Array) -> list[Array]:
        initial = GaussianMixtureModelJax.from_squeezed(means, covariances, weights)
        fitted = EMFitter(max_iter=STEP_COUNT, tol=0, reg_covar=0).fit(x, initial).gmm
        estimates = fitted.weights, fitted.means, fitted.covariances.values
        return [
            estimate.reshape(template.shape)
            for estimate, template in zip(estimates, (weights, means, covariances), strict=True)
        ]

    return _score_result(_time_vmapped(fit_dataset, values, init, from_numpy), values)


def time_textbook_steps(
    values: np.ndarray,
    init: InitialParams,
    tol: float = -np.inf,
    max_steps: int = STEP_COUNT,
    from_numpy: bool = False,
) -> Timing[np.ndarray]:
    """Time textbook EM in the dtype of `values`, until a step gains less than `tol`."""
    os.environ["PJRT_NPROC"] = str(CORE_COUNT + 2)  # See time_gmmx_steps.
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", values.dtype == np.float64)

    def fit_dataset(x: Array, *initial_params: Array) -> Sequence[Array]:
        def compute_log_density(mean: Array, covariance: Array) -> Array:
            cholesky_factor = jnp.linalg.cholesky(covariance)
            whitened = (x - mean) @ jnp.linalg.inv(cholesky_factor).T
            return -(whitened**2).sum(-1) / 2 - jnp.log(jnp.diag(cholesky_factor)).sum()

        def em_step(params: Sequence[Array]) -> tuple[Sequence[Array], Array]:
            weights, means, covariances = params
            log_joint = jnp.log(weights)[:, None] + jax.vmap(compute_log_density)(
                means, covariances
            )
            responsibilities = jax.nn.softmax(log_joint, axis=0)
            counts = responsibilities.sum(1)
            means = responsibilities @ x / counts[:, None]
            centered = x - means[:, None]
            scatter = (centered * responsibilities[..., None]).mT @ centered
            params = counts / len(x), means, scatter / counts[:, None, None]
            return params, jax.nn.logsumexp(log_joint, axis=0).sum()

        if tol == -np.inf:  # The log-likelihood is unused, so the compiler eliminates it.
            return jax.lax.fori_loop(
                0, max_steps, lambda _, params: em_step(params)[0], initial_params
            )
        return jax.lax.while_loop(
            lambda carry: (carry[1] - carry[2] > tol) & (carry[3] < max_steps),
            lambda carry: (*em_step(carry[0]), carry[1], carry[3] + 1),
            (*em_step(initial_params), -jnp.inf, 1),
        )[0]

    return _score_result(_time_vmapped(fit_dataset, values, init, from_numpy), values)


def time_textbook_missing_steps(values: np.ndarray, init: InitialParams) -> Timing[np.ndarray]:
    """Time textbook EM with missing values, which solves one linear system per row.

    The log-likelihood comes from an extra step, since `_score_result` needs complete data.
    """
    os.environ["PJRT_NPROC"] = str(CORE_COUNT + 2)
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def condition_row(mean: Array, covariance: Array, x: Array) -> tuple[Array, Array, Array]:
        observed = ~jnp.isnan(x)
        cholesky_factor = jnp.linalg.cholesky(
            jnp.where(observed & observed[:, None], covariance, jnp.eye(len(x)))
        )
        right_hand_side = jnp.where(observed[:, None], jnp.column_stack([x - mean, covariance]), 0)
        whitened = jax.scipy.linalg.solve_triangular(cholesky_factor, right_hand_side, lower=True)
        z, cross_covariance = whitened[:, 0], whitened[:, 1:]
        log_density = (
            -(z @ z + observed.sum() * np.log(2 * np.pi)) / 2
            - jnp.log(jnp.diag(cholesky_factor)).sum()
        )
        return (
            log_density,
            mean + z @ cross_covariance,
            covariance - cross_covariance.T @ cross_covariance,
        )

    def em_step(x: Array, params: Sequence[Array]) -> tuple[Sequence[Array], Array]:
        condition_rows = jax.vmap(jax.vmap(condition_row, (None, None, 0)), (0, 0, None))
        log_densities, imputed, conditional_covariances = condition_rows(*params[1:], x)
        log_joint = jnp.log(params[0])[:, None] + log_densities
        responsibilities = jax.nn.softmax(log_joint, axis=0)
        counts = responsibilities.sum(1)
        responsibilities /= counts[:, None]
        means = jnp.einsum("kn,knd->kd", responsibilities, imputed)
        centered = imputed - means[:, None]
        scatter = (centered * responsibilities[..., None]).mT @ centered
        scatter += jnp.einsum("kn,knab->kab", responsibilities, conditional_covariances)
        return (counts / len(x), means, scatter), jax.nn.logsumexp(log_joint, axis=0).sum()

    def fit_dataset(x: Array, *initial_params: Array) -> Array:
        return jax.lax.scan(
            lambda params, _: em_step(x, params), initial_params, length=STEP_COUNT + 1
        )[1][-1]

    timing = _time_vmapped(fit_dataset, values, init)
    return timing._replace(result=np.asarray(timing.result))


def time_torch_steps(
    values: np.ndarray, init: InitialParams, from_numpy: bool = False
) -> Timing[np.ndarray]:
    """Time textbook EM on batched PyTorch tensors, on a GPU if one is available."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    arguments = [
        torch.tensor(array.astype(values.dtype), device="cpu" if from_numpy else device)
        for array in (values, *_broadcast_params(init))
    ]

    def run_fit() -> list[np.ndarray]:
        x, weights, means, covariances = (tensor.to(device) for tensor in arguments)
        for _ in range(STEP_COUNT):
            cholesky_factor = torch.linalg.cholesky_ex(covariances).L
            whitened = torch.linalg.inv_ex(cholesky_factor).inverse @ (
                x.mT[:, None] - means[..., None]
            )
            offset = weights.log() - cholesky_factor.diagonal(0, -2, -1).log().sum(-1)
            responsibilities = (offset[..., None] - whitened.square().sum(-2) / 2).softmax(1)
            counts = responsibilities.sum(-1, keepdim=True)
            weights, means = counts[..., 0] / x.shape[1], responsibilities @ x / counts
            centered = x.mT[:, None] - means[..., None]
            covariances = (
                (centered * responsibilities[:, :, None]) @ centered.mT / counts[..., None]
            )
        return [tensor.cpu().numpy() for tensor in (weights, means, covariances)]

    return _score_result(time_calls(run_fit, MIN_TIMING_SECONDS), values)


def time_jaxem_cold(values: np.ndarray, counts: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the seconds to import jaxem and fit the resamples, and their log-likelihoods."""
    start_time = time.perf_counter()
    import jaxem

    fits = jaxem.fit_batch(jaxem.GaussianMixture(2), jaxem.Data(values[None], weights=counts))
    return time.perf_counter() - start_time, fits.log_likelihood


def time_sklearn_cold(values: np.ndarray, counts: np.ndarray) -> tuple[float, np.ndarray]:
    """As `time_jaxem_cold`. The fits run on one core, and their time is divided by CORE_COUNT."""
    start_time = time.perf_counter()
    from sklearn.mixture import GaussianMixture
    from threadpoolctl import threadpool_limits

    import_end_time = time.perf_counter()
    with threadpool_limits(1):
        resamples = [values.repeat(row_counts, axis=0) for row_counts in counts]
        fits = [GaussianMixture(2, random_state=0).fit(x) for x in resamples]
    seconds = import_end_time - start_time + (time.perf_counter() - import_end_time) / CORE_COUNT
    return seconds, np.array(
        [fit.score(x) * len(x) for fit, x in zip(fits, resamples, strict=True)]
    )
