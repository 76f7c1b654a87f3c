"""The base class of models in which each row comes from one of k components."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxem.core import capabilities, hooks
from jaxem.core.capabilities import available_if, require_capability, supports
from jaxem.core.data import Data
from jaxem.core.domains import SimplexDomain
from jaxem.core.logarithms import xlogy
from jaxem.core.model import Model
from jaxem.core.params import Params, make_params_type
from jaxem.core.prior import PseudoObservations, compute_prior_statistics, make_weak_prior
from jaxem.core.spec import resolve_model
from jaxem.core.types import PyTree, ValidationRule
from jaxem.core.units import Units
from jaxem.core.validation_issue import ValidationIssue
from jaxem.families.capabilities import (
    Imputed,
    SupportsCellPosterior,
    get_shared_fields,
    get_sort_key,
)
from jaxem.families.family import Family
from jaxem.families.numerics import safe_divide
from jaxem.models.combination import (
    ComponentField,
    combine,
    combine_fields,
    combine_mapped,
    rename_fields,
)
from jaxem.models.components import Components, HomogeneousComponents, make_components


class Membership(NamedTuple):
    """The posterior of each row's component, and of its cells if every family defines `impute`.

    Attributes:
        responsibilities: (rows, k) posterior probabilities of the components.
        values: (rows, columns) posterior means of the cells, or None.
        variances: (rows, columns) posterior variances of the cells, or None.
    """

    responsibilities: Array
    values: Array | None = None
    variances: Array | None = None


class CompositeStatistics(NamedTuple):
    """The expected statistics of a composite model.

    Attributes:
        counts: for each of the `proportion_fields`, expected counts of the same shape.
        components: the families' statistics, packed as `Components` describes.
    """

    counts: list[Array]
    components: PyTree


def is_overridden(model: Model, base: type, name: str) -> bool:
    """Return whether `model` overrides the method `name` of `base`, and so may call `super()`."""
    return getattr(type(model), name) is not getattr(base, name)


def all_families_support(model: "Composite", protocol: type) -> bool:
    return all(supports(family, protocol) for family in model.components.families)


def _has_m_step(model: "Composite") -> bool:
    return all(resolve_model(family).has_m_step for family in model.components.families)


def _has_log_prior(model: "Composite") -> bool:
    return is_overridden(model, Composite, "log_prior") or any(
        supports(family, capabilities.SupportsLogPrior) for family in model.components.families
    )


def _has_alignment(model: "Composite") -> bool:
    return is_overridden(model, Composite, "align") or any(
        supports(family, capabilities.SupportsAlignment) for family in model.components.families
    )


def _align_component(
    family: Family, params: Params, final: Params, reference: Params, fixed: Params
) -> Params:
    """Align one component. It cannot change a field that it shares with the others."""
    shared = {name: jnp.ones_like(getattr(fixed, name)) for name in get_shared_fields(family)}
    return hooks.align_params(family, params, final, reference, fixed.replace(**shared))


class Composite(Model):
    """A latent process that selects a component for each row, and the components' families.

    The parameters are the `proportion_fields` of the latent process, followed by the families'
    fields. The families' capabilities are inherited by the rules of `jaxem.models.combination`.
    """

    #: The simplex fields of the latent process. Field i has i + 1 axes of length k.
    proportion_fields: ClassVar[tuple[str, ...]] = ()
    has_complete_data_variant = True

    def __init__(self, family: Family | Sequence[Family], k: int | None = None) -> None:
        self.components: Components[PyTree] = make_components(family, k)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.get_arguments().values()))})"

    def get_arguments(self) -> dict[str, object]:
        if isinstance(self.components, HomogeneousComponents):
            return {"family": self.components.family, "k": self.k}
        return {"family": list(self.components.families)}

    @property
    def k(self) -> int:
        """The number of components."""
        return self.components.k

    # The latent process, which a subclass defines

    @abstractmethod
    def compute_entry_probabilities(self, params: Params) -> Array:
        """Return the (k,) probabilities of entering each component, which are 0 if it is empty."""

    @abstractmethod
    def compute_occupancy(self, params: Params, n_observations: Array) -> Array:
        """Return the (k,) expected fractions of the rows that come from each component."""

    @abstractmethod
    def draw_labels(self, key: Array, params: Params, data: Data) -> Array:
        """Draw the (rows,) component indices from their joint posterior."""

    @abstractmethod
    def compute_responsibilities(self, params: Params, data: Data) -> Array:
        """Return the (k, rows) posterior probabilities of the components."""

    # EM

    def compute_component_densities(self, params: Params, data: Data) -> tuple[Array, object]:
        """Return the (k, rows) log-densities, and the packed latent results of the families.

        A labeled row has a log-density of -inf under every other component.
        """
        log_densities, latent = self.components.infer(self.get_component_params(params), data)
        if data.labels is not None:
            labels = data.labels[None]
            is_allowed = (labels < 0) | (labels == jnp.arange(self.k, dtype=labels.dtype)[:, None])
            log_densities = jnp.where(is_allowed, log_densities, -jnp.inf)
        return log_densities, latent

    def compute_component_statistics(
        self, params: Params, data: Data, weights: Array, latent: object
    ) -> object:
        """Return the packed statistics of the components, from their (k, rows) `weights`."""

        def compute_statistics(
            family: Family, data: Data, component: Params, weights: Array, latent: object
        ) -> object:
            return family.statistics(component, data, weights, latent)

        components = self.get_component_params(params)
        return self.components.map(compute_statistics, components, weights, latent, data=data)

    def get_component_counts(self, component_stats: object) -> Array:
        """Return the (k,) expected row counts in the packed statistics."""
        return self._map_to_array(lambda _, stats: stats.weight, component_stats)

    @available_if(_has_m_step)
    def m_step(self, stats: CompositeStatistics, previous: Params) -> Params:
        components = self.components.map(
            lambda family, *arguments: family.m_step(*arguments),
            stats.components,
            self.get_component_params(previous),
        )
        sizes = self.get_component_counts(stats.components)
        # A state that occurs only at the last step keeps its previous transition probabilities.
        proportions = (
            safe_divide(counts, counts.sum(-1, keepdims=True), default)
            for counts, default in zip(stats.counts, self._get_proportions(previous), strict=True)
        )
        return self.make_params(proportions, components, sizes / sizes.sum())

    def q(self, params: Params, stats: CompositeStatistics, previous: Params) -> Array:
        component_terms = self._map_to_array(
            lambda family, *arguments: family.q(*arguments),
            self.get_component_params(params),
            stats.components,
            self.get_component_params(previous),
        )
        latent_terms = map(xlogy, stats.counts, self._get_proportions(params))
        return sum((terms.sum() for terms in latent_terms), component_terms.sum())

    # Validation

    @property
    def requires(self) -> tuple[str, ...]:
        names = (name for family in self.components.families for name in family.requires)
        return tuple(dict.fromkeys(names))

    @property
    def accepts(self) -> tuple[str, ...]:
        first, *others = (family.accepts for family in self.components.families)
        return "labels", *(name for name in first if all(name in names for names in others))

    def check(self, data: Data) -> Iterable[ValidationRule]:
        return self.components.check_values(data)

    def check_arrays(self, data: Data) -> Iterable[ValidationRule]:
        rules = (hooks.check_arrays(family, data) for family in self.components.families)
        yield from combine(capabilities.SupportsArrayChecks, rules)
        if (labels := data.labels) is not None:
            is_invalid = ~((labels >= -1) & (labels < self.k) & (labels % 1 == 0))
            yield is_invalid, f"labels must be integers from 0 to {self.k - 1}, or -1 if unknown"

    def check_estimable(self, data: Data) -> Iterable[ValidationRule]:
        rules = (hooks.check_estimable(family, data) for family in self.components.families)
        return combine(capabilities.SupportsEstimabilityChecks, rules)

    def diagnose(self, data: Data) -> ValidationIssue | str | None:
        tables = [table for table in (data.values, data.covariates) if table is not None]
        row_count = len(np.unique(np.nan_to_num(np.hstack(tables)), axis=0))
        if row_count < self.k:
            return f"{row_count} distinct rows are too few for {self.k} components. Reduce k"
        issues = (hooks.diagnose_data(family, data) for family in self.components.families)
        return combine(capabilities.SupportsDiagnosis, issues)

    def n_columns(self, params: Params) -> int:
        family_params = self.components.group_by_family(self._get_component_fields(params))
        counts = map(hooks.count_columns, self.components.families, family_params)
        return combine(capabilities.SupportsColumnCount, counts)

    @property
    def imputes_missing_values(self) -> bool:
        flags = (resolve_model(x).imputes_missing_values for x in self.components.families)
        return combine(capabilities.SupportsMissingValueTerms, flags)

    @property
    def is_monotone(self) -> bool:
        flags = (resolve_model(family).is_monotone for family in self.components.families)
        return combine(capabilities.SupportsNonMonotoneSteps, flags)

    # Fields

    @property
    def constants(self) -> Mapping[str, bool | np.ndarray]:
        entries = [getattr(family, "constants", {}) for family in self.components.families]
        return combine_fields(capabilities.SupportsConstants, entries, self._iterate_fields())

    @property
    def known(self) -> Mapping[str, ArrayLike]:
        entries = [hooks.get_known_values(family) for family in self.components.families]
        return combine_fields(capabilities.SupportsKnownValues, entries, self._iterate_fields())

    @property
    def column_axes(self) -> Mapping[str, tuple[str | None, ...]]:
        entries = [getattr(family, "column_axes", {}) for family in self.components.families]
        return combine_fields(capabilities.SupportsColumnNames, entries, self._iterate_fields())

    @property
    def separable_fields(self) -> tuple[str, ...]:
        entries = [
            dict.fromkeys(getattr(family, "separable_fields", ()))
            for family in self.components.families
        ]
        protocol = capabilities.SupportsSeparableFields
        return tuple(combine_fields(protocol, entries, self._iterate_fields()))

    def with_fixed_entries(self, masks: Mapping[str, np.ndarray]) -> Self:
        family_masks: list[dict[str, np.ndarray]] = [{} for _ in self.components.families]
        for name, field in self._iterate_fields():
            if name in masks:
                family_masks[field.family_index][field.name] = masks[name]
        families = map(hooks.apply_fixed_entries, self.components.families, family_masks)
        return combine_mapped(capabilities.SupportsFixedEntries, families, self._replace_families)

    def unidentified(self, params: Params) -> list[Params]:
        families = self.components.families * self.components.components_per_family
        components = self.components.unpack(self.get_component_params(params))
        zeros = jax.tree.map(jnp.zeros_like, components)

        def embed_directions(j: int) -> Iterator[Params]:
            for direction in hooks.get_unidentified_directions(families[j], components[j]):
                packed = self.components.pack([*zeros[:j], direction, *zeros[j + 1 :]])
                yield self.make_params((0 * x for x in self._get_proportions(params)), packed)

        directions = map(embed_directions, range(self.k))
        return list(combine(capabilities.SupportsUnidentifiedDirections, directions))

    # Priors

    @property
    def conjugates(self) -> Mapping[str, str]:
        entries = [family.conjugates for family in self.components.families]
        inherited = rename_fields(entries, self._iterate_fields())
        return dict.fromkeys(self.proportion_fields, "Dirichlet") | inherited

    @available_if(_has_log_prior)
    def log_prior(self, params: Params) -> Array:
        """Return the sum over the components. A shared field contributes once for each."""
        components = self.get_component_params(params)
        log_priors = self._map_to_array(hooks.compute_custom_log_prior, components)
        return combine(capabilities.SupportsLogPrior, log_priors)

    @available_if(partial(all_families_support, protocol=capabilities.SupportsConjugatePriors))
    def imagine(self, prior: PseudoObservations, previous: Params) -> CompositeStatistics:
        def compute_statistics(
            family: Family, component_prior: PseudoObservations, component: Params
        ) -> object:
            # Each component contributes 1/k of the pseudo-observations of a shared field.
            rows = component_prior.rows
            shared_rows = {name: getattr(rows, name) / self.k for name in get_shared_fields(family)}
            component_prior = component_prior._replace(rows=rows.replace(**shared_rows))
            return compute_prior_statistics(family, component_prior, component)

        priors = self.components.map(
            lambda _, *fields: PseudoObservations(*fields),
            self.get_component_params(prior.center),
            self.get_component_params(prior.rows),
            prior.context,
        )
        stats = self.components.map(compute_statistics, priors, self.get_component_params(previous))
        centers, rows = self._get_proportions(prior.center), self._get_proportions(prior.rows)
        assemble = partial(CompositeStatistics, list(map(jnp.multiply, centers, rows)))
        return combine_mapped(capabilities.SupportsConjugatePriors, stats, assemble)

    def weak_prior(self, data: Data, k: int = 1) -> PseudoObservations:
        """Use each family's weak prior, and none on the `proportion_fields`, to keep zeros."""

        def assemble(priors: list[PseudoObservations]) -> PseudoObservations:
            center, rows, context = map(self.components.pack, zip(*priors, strict=True))
            ranks = range(1, len(self.proportion_fields) + 1)
            uniform = [jnp.full((self.k,) * rank, 1 / self.k) for rank in ranks]
            return PseudoObservations(
                self.make_params(uniform, center),
                self.make_params((0 * x for x in uniform), rows),
                context,
            )

        priors = [make_weak_prior(family, data, self.k) for family in self.components.families]
        priors *= self.components.components_per_family
        return combine_mapped(capabilities.SupportsWeakPrior, priors, assemble)

    # Precision and speed

    def units(self, data: Data) -> Units:
        return self.components.choose_units(data)

    def convert(self, params: Params, units: Units) -> Params:
        convert = partial(hooks.convert_params, units=units)
        components = self.components.map(convert, self.get_component_params(params))
        assemble = partial(self.make_params, self._get_proportions(params))
        return combine_mapped(capabilities.SupportsUnitConversion, components, assemble)

    def rounding(self, params: Params, units: Units) -> Array:
        # Without a prior, a fitted component whose probability approaches 0 is degenerate too.
        probabilities = self.compute_entry_probabilities(params)
        weight_errors = float(jnp.finfo(probabilities.dtype).eps) / abs(probabilities)
        needs_rows = np.array(self.components.is_fitted) & (self.prior is None)
        weight_errors = jnp.where(needs_rows, weight_errors, 0)
        estimate_error = partial(hooks.estimate_rounding_error, units=units)
        errors = self._map_to_array(estimate_error, self.get_component_params(params))
        return combine(capabilities.SupportsRoundingError, jnp.maximum(errors, weight_errors))

    def get_term_magnitude(self, data: Data) -> Array:
        magnitudes = (hooks.get_term_magnitude(family, data) for family in self.components.families)
        return combine(capabilities.SupportsTermMagnitude, magnitudes)

    def features(self, data: Data) -> object:
        return self.components.compute_features(data)

    def quick(self, n_columns: int, k: int = 1) -> Self | None:
        families, count = self.components.families, self.components.components_per_family
        variants = [hooks.get_fast_variant(family, n_columns, count) for family in families]
        if not any(variants):
            return None
        chosen = [variant or family for variant, family in zip(variants, families, strict=True)]
        return combine_mapped(capabilities.SupportsFastVariant, chosen, self._replace_families)

    # Ranking maxima, and the order of the components

    def is_thin(self, params: Params, n_observations: Array) -> Array:
        counts = self.compute_occupancy(params, n_observations) * n_observations
        return self.components.has_spurious_component(self.get_component_params(params), counts)

    def sort(self, params: Params, final: Params) -> Params:
        final_components = self.get_component_params(final)
        components = self.components.map(
            hooks.sort_params, self.get_component_params(params), final_components
        )
        assemble = partial(self.make_params, self._get_proportions(params))
        params = combine_mapped(capabilities.SupportsSorting, components, assemble)
        return self.relabel(params, self.components.get_canonical_order(final_components))

    def relabel(self, params: Params, order: Array) -> Params:
        proportions = (
            x[order][:, order] if x.ndim == 2 else x[order] for x in self._get_proportions(params)
        )
        components = self.components.permute(self.get_component_params(params), order)
        return self.make_params(proportions, components)

    @available_if(_has_alignment)
    def align(self, params: Params, final: Params, reference: Params, fixed: Params) -> Params:
        arguments = map(self.get_component_params, (params, final, reference, fixed))
        components = self.components.map(_align_component, *arguments)
        assemble = partial(self.make_params, self._get_proportions(params))
        return combine_mapped(capabilities.SupportsAlignment, components, assemble)

    def mismatch(self, params: Params, reference: Params, data: Data) -> Array:
        """Return the (k, k) cross-entropies, whose ranking does not depend on the units."""

        def compute_divergence(family: Family, expected: Params, actual: Params) -> Array:
            fixed = jax.tree.map(partial(jnp.zeros_like, dtype=bool), actual)
            actual = _align_component(family, actual, actual, expected, fixed)
            has_conjugate_prior = supports(family, capabilities.SupportsConjugatePriors)
            if not has_conjugate_prior:
                return (get_sort_key(family, expected) - get_sort_key(family, actual)) ** 2
            prior = PseudoObservations.from_center(expected, make_weak_prior(family, data).context)
            return -family.q(actual, compute_prior_statistics(family, prior, expected), expected)

        return self.components.compare_pairs(
            compute_divergence,
            self.get_component_params(reference),
            self.get_component_params(params),
        )

    # Using a fit

    def make_membership(self, params: Params, data: Data, responsibilities: Array) -> Membership:
        """Return the posterior that follows from the (k, rows) `responsibilities`."""

        def impute_cells(family: Family, data: Data, component: Params) -> Imputed:
            return require_capability(family, SupportsCellPosterior).impute(component, data)

        def assemble(imputed: object) -> Membership:
            means = self._map_to_array(lambda _, x: x.values, imputed)  # (k, rows, columns)
            variances = self._map_to_array(lambda _, x: x.variances, imputed)
            # Averaging offsets from the first component returns an observed cell exactly.
            offsets, weights = means - means[:1], responsibilities[..., None]
            mean_offset = (weights * offsets).sum(0)
            variance = (weights * (variances + (offsets - mean_offset[None]) ** 2)).sum(0)
            return Membership(responsibilities.T, means[0] + mean_offset, variance)

        if not all_families_support(self, SupportsCellPosterior):
            return Membership(responsibilities.T)
        imputed = self.components.map(impute_cells, self.get_component_params(params), data=data)
        return combine_mapped(SupportsCellPosterior, imputed, assemble)

    @available_if(partial(all_families_support, protocol=capabilities.SupportsImputation))
    def draw_missing(self, key: Array, params: Params, data: Data) -> Array:
        label_key, cell_key = jax.random.split(key)

        def draw_cells(family: Family, component: Params) -> Array:
            imputer = require_capability(family, capabilities.SupportsImputation)
            return imputer.draw_missing(cell_key, component, data)

        draws = self._map_to_array(draw_cells, self.get_component_params(params))
        select_rows = partial(_select_rows, self.draw_labels(label_key, params, data))
        return combine_mapped(capabilities.SupportsImputation, draws, select_rows)

    def sample_components(
        self, key: Array, params: Params, labels: Array, arrays: Mapping[str, Array]
    ) -> Array:
        """Draw row i from the component ``labels[i]``, given the per-row `arrays` by name."""

        # Only one component's draw is kept for each row, so all components can use the same key.
        def draw_rows(family: Family, component: Params) -> Array:
            names = arrays.keys() & {*family.requires, *family.accepts}
            sample = require_capability(family, capabilities.SupportsSampling).sample
            return sample(key, component, len(labels), **{name: arrays[name] for name in names})

        draws = self._map_to_array(draw_rows, self.get_component_params(params))
        return combine_mapped(capabilities.SupportsSampling, draws, partial(_select_rows, labels))

    # The structure of the parameters

    def get_component_params(self, params: Params) -> object:
        """Return the parameters of the components, packed as `Components` describes."""
        return self.components.from_fields(self._get_component_fields(params))

    def make_params(
        self, proportions: Iterable[Array], components: object, weights: Array | None = None
    ) -> Params:
        """Build ``self.Params``. `components` and `weights` are as for `Components.to_fields`."""
        constructor: Callable[..., Params] = self.Params
        return constructor(*proportions, *self.components.to_fields(components, weights))

    def _get_proportions(self, params: Params) -> list[Array]:
        return [getattr(params, name) for name in self.proportion_fields]

    def _get_component_fields(self, params: Params) -> list[Array]:
        return list(params.as_dict().values())[len(self.proportion_fields) :]

    def _iterate_fields(self) -> Iterator[tuple[str, ComponentField]]:
        """Yield each field of the families, with its name in ``self.Params``."""
        names = list(self.Params.domains)[len(self.proportion_fields) :]
        yield from zip(names, self.components.fields, strict=True)

    def _map_to_array(self, function: Callable[..., ArrayLike], *packed: object) -> Array:
        return self.components.stack(self.components.map(function, *packed))

    def _replace_families(self, families: Iterable[Family]) -> Self:
        return self.replace(components=self.components.replace(families=tuple(families)))

    # This is defined last, because it shadows the class `Params` in the annotations after it.
    @property
    def Params(self) -> type[Params]:
        components = self.components
        return make_params_type(
            *((name, SimplexDomain()) for name in self.proportion_fields),
            *((components.get_field_name(field), field.domain) for field in components.fields),
        )


def _select_rows(labels: Array, draws: Array) -> Array:
    """Return ``draws[labels[i], i]`` for each row i of the (k, rows, ...) `draws`."""
    return draws[labels, jnp.arange(len(labels))]
