"""An equal mixture of N(θ, 1) and N(-θ, 1). EM converges sublinearly if the true θ is 0."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxem


def phi(theta: jax.Array) -> jax.Array:
    return theta**2 / 2


def psi(theta: jax.Array, row: jax.Array) -> jax.Array:
    """Marginalize over the latent sign s. The complete data are (x, s), with statistic F = s x."""
    x = row[0]
    return jnp.logaddexp(theta * x, -theta * x) - x**2 / 2 - jnp.log(8 * jnp.pi) / 2


SYMMETRIC = jaxem.ExponentialFamily(phi, start=1.0, psi=psi)


def unit_sample(row_count: int = 1000) -> np.ndarray:
    """Return a Gaussian sample scaled to mean(x²) = 1, so the convergence rate at θ = 0 is 1."""
    x = np.random.default_rng(0).normal(size=row_count)
    return x / np.sqrt(np.mean(x**2))


if __name__ == "__main__":
    x = unit_sample()
    fit = jaxem.fit(SYMMETRIC, x, accelerator=None, tol=0, max_steps=4000, history=True)
    print(f"θ decays as t^-{jaxem.observed_rate(fit).exponent:.3f}")
    print(jaxem.convergence(fit, x))
