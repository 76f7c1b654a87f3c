"""Functions of a Gamma distribution's shape, for `Gamma`, `StudentT` and `NegativeBinomial`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxem.core.loops import run_short_loop

_NEWTON_STEP_COUNT = 4
DEVIANCE_SERIES_RADIUS = 1 / 16
_DEVIANCE_SERIES_DEGREE = 15  # reaches float64 precision within the radius


class GammaSums(NamedTuple):
    """The sufficient statistics of a Gamma variable u: weighted sums of 1, u and log u."""

    weight: Array
    total: Array
    log_total: Array


def log_minus_digamma(a: Array) -> Array:
    """Return log(a) - ψ(a), without cancellation for a large `a`.

    It evaluates the asymptotic series at a + 8, and applies the recurrence of ψ eight times.
    """
    shifted = a + 8
    r = 1 / shifted**2
    series = 1 / 12 - r * (
        1 / 120 - r * (1 / 252 - r * (1 / 240 - r * (1 / 132 - r * 691 / 32760)))
    )
    # The sum of 1 / (a + j) over j < 8, two terms at a time.
    reciprocal_sum = sum((2 * a + 7) / ((a + j) * (a + 7 - j)) for j in range(4))
    return 1 / (2 * shifted) + r * series + reciprocal_sum - jnp.log1p(8 / a)


def log_gamma_remainder(a: Array) -> Array:
    """Return log Γ(a) - (a log a - a), without cancellation for a large `a`.

    It evaluates Stirling's series at a + 8. Its derivative is ``-log_minus_digamma(a)``.
    """
    shifted = a + 8
    r = 1 / shifted**2
    series = 1 / 12 - r * (
        1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r * (1 / 1188 - r * 691 / 360360)))
    )
    # Γ(a + 8) / Γ(a) / (a + 8)⁸
    rising_factorial = math.prod((a + j) * (1 / shifted) for j in range(8))
    log_correction = jnp.log(rising_factorial * jnp.sqrt(shifted / (2 * math.pi)))
    return series / shifted + a * jnp.log1p(8 / a) - 8 - log_correction


def compute_half_deviance(residual: Array, log_ratio: Array) -> Array:
    """Return e - log(1 + e), without cancellation in it or its derivatives for a small e.

    Args:
        residual: e = (x - mean) / mean.
        log_ratio: log(x) - log(mean), which is read only outside `DEVIANCE_SERIES_RADIUS`. Unlike
            log1p(e), it is accurate for x far below the mean, and needs no logarithm for each mean.
    """
    is_small = abs(residual) < DEVIANCE_SERIES_RADIUS
    e = jnp.where(is_small, residual, 0)
    series = jnp.zeros_like(e)
    for power in range(_DEVIANCE_SERIES_DEGREE, 1, -1):
        series = 1 / power - e * series
    return jnp.where(is_small, e * e * series, residual - log_ratio)


def solve_shape_equation(target: Array) -> Array:
    """Return the maximum likelihood shape: the `a` for which log(a) - ψ(a) equals `target`.

    This is Newton's method in 1 / a (Minka, 2002, "Estimating a Gamma distribution").
    """

    def take_newton_step(_: Array, a: Array) -> Array:
        value, slope = jax.jvp(log_minus_digamma, (a,), (a,))
        return a / (1 + (value - target) / slope)

    initial_shape = (3 - target + jnp.sqrt((target - 3) ** 2 + 24 * target)) / (12 * target)
    return run_short_loop(_NEWTON_STEP_COUNT, take_newton_step, initial_shape)


def compute_gamma_q(shape: Array, rate: Array, sums: GammaSums) -> Array:
    """Return the log-likelihood of Gamma(shape, rate) for the sufficient statistics `sums`."""
    constant = shape * jnp.log(rate) - gammaln(shape)
    return (sums.weight * constant + (shape - 1) * sums.log_total - rate * sums.total).sum()
