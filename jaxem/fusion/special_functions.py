"""The elementwise functions that Mosaic GPU lacks, in terms of those that it has."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxem.fusion.graph import OPERATIONS, Operations

_SHIFT = 10  # the asymptotic series reach float64 precision above this argument
_BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_ERFC_FRACTION_START = 2.0  # below this, 1 - erf(x) loses at most a factor of 214 in precision
_ERFC_FRACTION_DEPTH = 24


def _evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Return the sum of ``coefficients[i] * x**i``."""
    result = lax.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _round(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def floor(x: Array) -> Array:
    return jnp.where(_round(x) > x, _round(x) - 1, _round(x))


def ceil(x: Array) -> Array:
    return -floor(-x)


def rem(x: Array, y: Array) -> Array:
    magnitude = jnp.where(abs(x) < abs(y), abs(x), abs(x) - abs(y) * floor(abs(x / y)))
    return jnp.where(x < 0, -magnitude, magnitude)


def log1p(x: Array) -> Array:
    """Near 0, use the series of ``2 atanh(x / (2 + x))``."""
    z = x / (2 + x)
    series = z * _evaluate_polynomial([2 / n for n in range(1, 15, 2)], z * z)
    return jnp.where(abs(x) < 1 / 8, series, lax.log(1 + x))


def expm1(x: Array) -> Array:
    """Near 0, use the Taylor series."""
    series = x * _evaluate_polynomial([1 / math.factorial(n) for n in range(1, 11)], x)
    return jnp.where(abs(x) < 1 / 8, series, lax.exp(x) - 1)


def power(x: Array, y: Array) -> Array:
    magnitude = jnp.where((y == 0) | (abs(x) == 1), 1, lax.exp(y * lax.log(abs(x))))
    signed = jnp.where(_round(y / 2) == y / 2, magnitude, -magnitude)
    return jnp.where(x < 0, jnp.where(_round(y) == y, signed, math.nan), magnitude)


def lgamma(x: Array) -> Array:
    """Use Stirling's series above `_SHIFT`, the recurrence of Γ below it, and reflection at 0."""
    z = jnp.where(x < 0, 1 - x, x)
    is_shifted = z < _SHIFT
    shifted = jnp.where(is_shifted, z + _SHIFT, z)
    inverse = 1 / shifted
    coefficients = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI_NUMBERS, 1)]
    series = inverse * _evaluate_polynomial(coefficients, inverse * inverse)
    rising_factorial = jnp.where(
        is_shifted, math.prod((z + j for j in range(1, _SHIFT)), start=z), 1
    )
    stirling = (shifted - 0.5) * (lax.log(shifted) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    reflection = abs(lax.sin(math.pi * (x - _round(x)))) * (1 / math.pi)
    log_factor = lax.log(jnp.where(x < 0, rising_factorial / reflection, rising_factorial))
    return jnp.where(x < 0, log_factor - stirling, stirling - log_factor)


def digamma(x: Array) -> Array:
    """Use the asymptotic series at ``x + _SHIFT``, the recurrence of ψ, and reflection at 0."""
    z = jnp.where(x < 0, 1 - x, x)
    inverse = 1 / (z + _SHIFT)
    coefficients = [0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI_NUMBERS, 1))]
    series = lax.log(z + _SHIFT) - inverse / 2 - _evaluate_polynomial(coefficients, inverse**2)
    result = series - sum(1 / (z + j) for j in range(_SHIFT))
    angle = math.pi * (x - _round(x))
    result = jnp.where(x < 0, result - math.pi * lax.cos(angle) / lax.sin(angle), result)
    return jnp.where((x <= 0) & (angle == 0), math.nan, result)


def erfc(x: Array) -> Array:
    """Use ``1 - erf(x)``, or in the upper tail the even part of Laplace's continued fraction."""
    square = x * x
    # Each level is divided by x², so that neither term of the quotient overflows.
    inverse = 1 / square
    numerator, denominator = lax.full_like(x, 0), lax.full_like(x, 1)
    for n in range(_ERFC_FRACTION_DEPTH, 0, -1):
        level = (1 + (2 * n + 0.5) * inverse) * denominator - numerator
        numerator, denominator = (n * (n - 0.5)) * inverse * inverse * denominator, level
    fraction = denominator / ((1 + 0.5 * inverse) * denominator - numerator)
    tail = lax.exp(-square) / (math.sqrt(math.pi) * x) * fraction
    return jnp.where(x > _ERFC_FRACTION_START, tail, 1 - lax.erf(x))


KERNEL_OPERATIONS: Operations = {
    **OPERATIONS,
    **{function.__name__: function for function in (floor, ceil, rem, log1p, expm1)},
    **{function.__name__: function for function in (lgamma, digamma, erfc)},
    "pow": power,
}
