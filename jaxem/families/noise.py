"""Known measurement errors, as (rows, 1 or d) variances or (rows, d, d) covariances."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core import linalg
from jaxem.core.data import Data, get_observed_noise
from jaxem.core.types import ValidationRule

_TOLERANCE = 1e-6  # for a correlation matrix that was rounded to float32


def transpose_noise(data: Data) -> Array | None:
    """Return the noise of the observed cells as (d, rows) or (d, d, rows), or None."""
    return None if data.noise is None else jnp.moveaxis(get_observed_noise(data), 0, -1)


def draw_noise(key: Array, noise: Array, shape: tuple[int, ...]) -> Array:
    """Draw measurement errors of the given (rows, d) shape."""
    standard_normal = jax.random.normal(key, shape)
    if noise.ndim == 2:
        return jnp.sqrt(noise) * standard_normal
    # The ridge lets a singular covariance have a Cholesky factor.
    ridge = (1e-12 * linalg.diagonal(noise) + 1e-200)[..., None] * jnp.eye(shape[1])[None]
    return linalg.product(linalg.root_of(noise + ridge), standard_normal[..., None])[..., 0]


def check_noise(data: Data) -> Iterable[ValidationRule]:
    """Yield the validation rules for `data.noise`."""
    if data.noise is None:
        return
    noise, xp = get_observed_noise(data), data.values.__array_namespace__()
    has_matrices = noise.ndim > data.values.ndim
    variances = xp.linalg.diagonal(noise) if has_matrices else noise
    yield ~((variances >= 0) & (variances < np.inf)), "noise must be a finite variance, 0 or more"
    if has_matrices:
        deviations = xp.sqrt(xp.where(variances > 0, variances, 1))
        correlation = noise / deviations[..., :, None] / deviations[..., None, :]
        is_symmetric = (abs(correlation - correlation.mT) < _TOLERANCE).all((-2, -1))
        # An asymmetric matrix is replaced by one that has a negative eigenvalue.
        correlation = xp.where(is_symmetric[..., None, None], correlation, -1)
        is_invalid = xp.linalg.eigvalsh(correlation)[..., 0] < -_TOLERANCE
        yield is_invalid, "noise must be symmetric and positive semidefinite"
