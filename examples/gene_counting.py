"""Gene counting: estimate allele frequencies from phenotypes, with latent genotypes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import jaxem


class GeneCounting(jaxem.Model):
    """Genotype (i, j) has phenotype `phenotypes[i, j]`. A row contains one count per phenotype."""

    phenotypes: np.ndarray
    vector_is_row = values_are_counts = True

    class Params(jaxem.Params):
        p: jaxem.Simplex

    def init(self, key: jax.Array, data: jaxem.Data) -> Params:
        return self.Params(jnp.full(len(self.phenotypes), 1 / len(self.phenotypes)))

    def e_step(self, params: Params, data: jaxem.Data) -> tuple[jax.Array, jax.Array]:
        genotype_probabilities = jnp.outer(params.p, params.p)
        counts = data.values
        phenotype_probabilities = (
            jnp.zeros(counts.shape[1]).at[self.phenotypes].add(genotype_probabilities)
        )
        count_ratios = data.weights @ counts / phenotype_probabilities
        genotype_counts = genotype_probabilities * count_ratios[self.phenotypes]
        log_coefficients = gammaln(counts.sum(1) + 1) - gammaln(counts + 1).sum(1)
        log_density = log_coefficients + counts @ jnp.log(phenotype_probabilities)
        return 2 * genotype_counts.sum(1), data.weights @ log_density

    def m_step(self, allele_counts: jax.Array, previous: Params) -> Params:
        return self.Params(allele_counts / allele_counts.sum())

    def q(self, params: Params, allele_counts: jax.Array, previous: Params) -> jax.Array:
        return allele_counts @ jnp.log(params.p)

    def n_observations(self, data: jaxem.Data) -> jax.Array:
        return data.weights @ data.values.sum(1)


# Alleles A, B and O; groups A, B, AB and O in 521 patients (Clarke and others, 1959).
ABO_MODEL = GeneCounting(np.array([[0, 2, 0], [2, 1, 1], [0, 1, 3]]))
BLOOD_GROUP_COUNTS = [186, 38, 13, 284]

# Alleles C > I > T; carbonaria, insularia and typica (Givens and Hoeting).
MOTH_MODEL = GeneCounting(np.array([[0, 0, 0], [0, 1, 1], [0, 1, 2]]))
MOTH_COUNTS = [85, 196, 341]

if __name__ == "__main__":
    fit = jaxem.fit(ABO_MODEL, BLOOD_GROUP_COUNTS)
    print(fit, jaxem.standard_errors(fit, BLOOD_GROUP_COUNTS), sep="\n")
    print(jaxem.convergence(fit, BLOOD_GROUP_COUNTS))
