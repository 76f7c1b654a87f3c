"""Logarithms of probabilities that are safe where a probability is 0."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.linalg import dot

_MAX_UNROLLED_TERMS = 4


def xlogy(x: Array, y: Array) -> Array:
    """Return ``x * log(y)``, with value and derivatives 0 where both are 0."""
    return x * jnp.log(jnp.where((x == 0) & (y == 0), 1, y))


def safe_log(x: Array) -> Array:
    """Return ``log(x)``, with derivatives of 0 instead of NaN at 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def log_dot(probabilities: Array, counts: Array) -> Array:
    """Return ``log(probabilities) @ counts`` for (d,) and (d, rows), with 0 · log 0 = 0."""
    # A finite sentinel in place of -inf keeps this a single product.
    log_zero_sentinel = -(float(jnp.finfo(counts.dtype).max) ** 0.75)
    is_zero = probabilities == 0
    logs = jnp.where(is_zero, log_zero_sentinel, jnp.log(jnp.where(is_zero, 1, probabilities)))
    total = dot(logs, counts)
    return jnp.where(total <= log_zero_sentinel / 2, -jnp.inf, total)


def softmax(log_priors: Array, log_densities: Array) -> tuple[Array, Array]:
    """Apply Bayes' rule to (k,) and (k, rows). Return the posteriors and each row's log-density."""
    lowest = jnp.finfo(log_densities.dtype).min  # so that an impossible row gives -inf, not NaN
    if len(log_priors) > _MAX_UNROLLED_TERMS:
        log_joint = log_priors[:, None] + log_densities
        maximum = jax.lax.stop_gradient(log_joint).max(0, initial=lowest)
        scaled = jnp.exp(log_joint - maximum[None])
        total = scaled.sum(0)
        return scaled * (1 / total)[None], maximum + jnp.log(total)
    # Unrolled terms fuse into fewer passes over the rows than reductions need.
    terms = [log_priors[j] + log_densities[j] for j in range(len(log_priors))]
    maximum = jax.lax.stop_gradient(reduce(jnp.maximum, terms, jnp.asarray(lowest)))
    terms = [jnp.exp(term - maximum) for term in terms]
    total = reduce(jnp.add, terms)
    return jnp.stack([term * (1 / total) for term in terms]), maximum + jnp.log(total)
