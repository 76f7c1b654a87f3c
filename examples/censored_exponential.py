"""Right-censored exponential lifetimes. No m_step is defined, so jaxem maximizes q numerically."""

import jax
import jax.numpy as jnp

import jaxem


class CensoredExponential(jaxem.Model):
    """The expected value of a censored lifetime is its censoring time plus 1 / rate."""

    requires = ("censored",)

    class Params(jaxem.Params):
        rate: jaxem.Positive

    def init(self, key: jax.Array, data: jaxem.Data) -> Params:
        return self.Params(data.weights.sum() / (data.weights @ data.values[:, 0]))

    def e_step(self, params: Params, data: jaxem.Data) -> tuple[tuple, jax.Array]:
        time = data.values[:, 0]
        is_censored = (data.censored == 1).astype(time.dtype)
        log_density = (1 - is_censored) * jnp.log(params.rate) - params.rate * time
        stats = data.weights.sum(), data.weights @ (time + is_censored / params.rate)
        return stats, data.weights @ log_density

    def q(self, params: Params, stats: tuple, previous: Params) -> jax.Array:
        total_weight, total_time = stats
        return total_weight * jnp.log(params.rate) - params.rate * total_time


# Weeks in remission from acute myelogenous leukaemia (Miller, 1997), both arms pooled.
RELAPSE_TIMES = [9, 13, 18, 23, 31, 34, 48, 5, 5, 8, 8, 12, 23, 27, 30, 33, 43, 45]
CENSORING_TIMES = [13, 28, 45, 161, 16]
AML_DATA = jaxem.Data(
    RELAPSE_TIMES + CENSORING_TIMES, censored=[0] * len(RELAPSE_TIMES) + [1] * len(CENSORING_TIMES)
)

if __name__ == "__main__":
    print(jaxem.check_model(CensoredExponential(), AML_DATA))
    fit = jaxem.fit(CensoredExponential(), AML_DATA)
    print(fit, jaxem.convergence(fit, AML_DATA), sep="\n")
