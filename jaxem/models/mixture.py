"""A finite mixture of any families."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.capabilities import available_if
from jaxem.core.data import Data
from jaxem.core.logarithms import softmax
from jaxem.core.params import Params
from jaxem.core.prior import PseudoObservations
from jaxem.families.condensing import condense_to_distinct_rows
from jaxem.models.composite import CompositeStatistics, Membership, is_overridden
from jaxem.models.searchable_composite import SearchableComposite


def _can_condense(model: "Mixture") -> bool:
    is_discrete = all(family.measure != "continuous" for family in model.components.families)
    return is_discrete or is_overridden(model, Mixture, "condense")


class Mixture(SearchableComposite):
    """A finite mixture: each row x comes from one of k components, whose index z is latent.

        z ~ Categorical(weights)
        x | z = j ~ f_j(x; theta_j)

    See Dempster, Laird and Rubin (1977), section 4.3, and McLachlan and Peel (2000), *Finite
    Mixture Models*. ``Data(labels=...)`` gives z for the rows where it is known, and -1 elsewhere.

    Args:
        family: the family of all components, or a list with one family for each component.
        k: the number of components. Omit it if `family` is a list.

    Parameter fields:
        weights: (k,) mixing weights.
        With one family: its fields, with a leading axis of length k unless the components share
            them. Automatic starts return the components in ascending order of their first mean.
        With a list: each family's fields with its index appended, such as `rate_1`.
    """

    proportion_fields = ("weights",)

    # EM. The M step and Q are those of `Composite`.

    def infer(self, params: Params, data: Data) -> tuple[Array, Array, object]:
        """Apply Bayes' rule to each row.

        Returns:
            The (k, rows) responsibilities p(z = j | x), the (rows,) log-densities log p(x), and
            the latent results of the families.
        """
        log_densities, latent = self.compute_component_densities(params, data)  # (k, rows)
        responsibilities, log_density = softmax(jnp.log(params.weights), log_densities)
        return responsibilities, log_density, latent

    def e_step(self, params: Params, data: Data) -> tuple[CompositeStatistics, Array]:
        responsibilities, log_density, latent = self.infer(params, data)
        weights = responsibilities * data.weights[None]  # (k, rows)
        component_stats = self.compute_component_statistics(params, data, weights, latent)
        counts = self.get_component_counts(component_stats)  # (k,)
        return CompositeStatistics([counts], component_stats), (data.weights * log_density).sum()

    def init(self, key: Array, data: Data) -> Params:
        weights, components = self.components.make_start(key, data, is_first_start=True)
        return self.make_params([weights], components)

    def restart(self, key: Array, data: Data) -> Params:
        # Equal weights let a small group grow, which reaches the best maximum slightly more often.
        _, components = self.components.make_start(key, data, is_first_start=False)
        return self.make_params([jnp.full(self.k, 1 / self.k)], components)

    def weak_prior(self, data: Data, k: int = 1) -> PseudoObservations:
        """Add one pseudo-observation of `weights`, so that an empty component's is positive."""
        prior = super().weak_prior(data)
        return prior._replace(rows=prior.rows.replace(weights=jnp.ones(self.k)))

    @available_if(_can_condense)
    def condense(self, data: Data) -> Data | None:
        return condense_to_distinct_rows(data)

    # Using a fit

    def log_density(self, params: Params, data: Data) -> Array:
        return self.infer(params, data)[1]

    def predict(self, params: Params, data: Data) -> Array:
        return self.infer(params, data)[0].argmax(0)

    def posterior(self, params: Params, data: Data) -> Membership:
        return self.make_membership(params, data, self.compute_responsibilities(params, data))

    def sample(self, key: Array, params: Params, n: int, **arrays: Array) -> Array:
        label_key, row_key = jax.random.split(key)
        labels = jax.random.choice(label_key, self.k, (n,), p=params.weights)
        return self.sample_components(row_key, params, labels, arrays)

    # The latent process

    def draw_labels(self, key: Array, params: Params, data: Data) -> Array:
        return jax.random.categorical(key, jnp.log(self.infer(params, data)[0]), axis=0)

    def compute_responsibilities(self, params: Params, data: Data) -> Array:
        return self.infer(params, data)[0]

    def estimate_proportions(self, data: Data, groups: Array, index: Array | int) -> list[Array]:
        return [groups.sum(1) / groups.sum()]

    def compute_entry_probabilities(self, params: Params) -> Array:
        return params.weights

    def compute_occupancy(self, params: Params, n_observations: Array) -> Array:
        return params.weights
