"""The components of a composite model: k of one family, or one of each family in a list."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from operator import and_, itemgetter, or_
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core import hooks
from jaxem.core.capabilities import SupportsFeatures, SupportsValueChecks
from jaxem.core.data import Data
from jaxem.core.node import Node, parse_positive_integer
from jaxem.core.params import Params
from jaxem.core.spec import resolve_model
from jaxem.core.types import PyTree, ValidationRule
from jaxem.core.units import COVARIATE_SYMMETRIES, Units
from jaxem.families.capabilities import (
    SupportsPartitioning,
    SupportsSpuriousComponents,
    find_spurious_components,
    get_shared_fields,
    get_sort_key,
    partition_rows,
)
from jaxem.families.constant import ConstantFamily
from jaxem.families.family import Family
from jaxem.families.numerics import smooth_assignments
from jaxem.families.regression import choose_shared_units
from jaxem.models.combination import ComponentField, combine, combine_mapped

T = TypeVar("T")
PackedParamsT = TypeVar("PackedParamsT")

#: A function of a family and the parameters of two of its components.
Divergence = Callable[[Family, Params, Params], Array]
ParamsTuple = tuple[Params, ...]


def _stack_trees(trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


class Components(Generic[PackedParamsT], Node):
    """Maps functions over k components, and translates their parameters to a composite's fields.

    A *packed* value holds one value for each component. It is stacked on a leading axis for
    homogeneous components, and is a tuple for heterogeneous ones.
    """

    families: tuple[Family, ...]
    k: int

    @property
    def components_per_family(self) -> int:
        return self.k // len(self.families)

    @property
    def leading_family(self) -> Family:
        """The first family with free parameters, whose natural scale the starts use."""
        return self.families[self.is_fitted.index(True) if any(self.is_fitted) else 0]

    @property
    def is_fitted(self) -> list[bool]:
        """For each component, whether it has free parameters."""
        is_fitted = [not isinstance(family, ConstantFamily) for family in self.families]
        return is_fitted * self.components_per_family

    # Fields

    @property
    def fields(self) -> list[ComponentField]:
        return [
            ComponentField(family_index, name, domain)
            for family_index, family in enumerate(self.families)
            for name, domain in family.Params.domains.items()
        ]

    @abstractmethod
    def get_field_name(self, field: ComponentField) -> str:
        """Return the composite's default name for `field`."""

    def group_by_family(self, values: Sequence[Array]) -> list[Params]:
        """Return each family's `Params`, from the values of `fields`."""
        remaining = iter(values)
        return [
            family.Params(*(next(remaining) for _ in family.Params.domains))
            for family in self.families
        ]

    @abstractmethod
    def from_fields(self, values: Sequence[Array]) -> PackedParamsT:
        """Return the packed parameters, from the values of `fields`."""

    @abstractmethod
    def to_fields(self, params: PackedParamsT, weights: Array | None = None) -> list[Array]:
        """Invert `from_fields`. Shared fields are averaged by the (k,) `weights`, if given."""

    # Packed values

    @abstractmethod
    def map(
        self, function: Callable[..., object], *packed: object, data: Data | None = None
    ) -> PyTree:
        """Return ``function(family, [data,] *values)`` for each component, packed.

        If `data` is given, each family receives it with its own features.
        """

    @abstractmethod
    def pack(self, values: Sequence[object]) -> PyTree:
        """Pack a sequence of k values."""

    @abstractmethod
    def unpack(self, params: PackedParamsT) -> list[Params]:
        """Return the parameters of each component."""

    @abstractmethod
    def stack(self, packed: PyTree) -> Array:
        """Return packed arrays of one shape as a (k, ...) array."""

    # Data

    @abstractmethod
    def check_values(self, data: Data) -> Iterable[ValidationRule]:
        """Yield the rules of the union of the components' supports."""

    @abstractmethod
    def choose_units(self, data: Data) -> Units:
        """Return units that every family can convert to."""

    @abstractmethod
    def compute_features(self, data: Data) -> object:
        """Return the features that `map` passes to the families."""

    # Fitting

    @abstractmethod
    def infer(self, params: PackedParamsT, data: Data) -> tuple[Array, object]:
        """Return the (k, rows) log-densities, and the packed latent results of `Family.infer`."""

    @abstractmethod
    def make_start(
        self, key: Array, data: Data, is_first_start: bool
    ) -> tuple[Array, PackedParamsT]:
        """Return starting (k,) mixing weights and packed parameters."""

    @abstractmethod
    def select_start_rows(self, key: Array, data: Data) -> Data:
        """Return `data` with weight 0 on the rows that no fitted component can explain."""

    @abstractmethod
    def start_from_groups(self, key: Array, data: Data, groups: Array) -> PackedParamsT:
        """Start each component on its own (k, rows) weights, as if it were the whole model."""

    @abstractmethod
    def has_spurious_component(self, params: PackedParamsT, counts: Array) -> Array:
        """Return whether any component is spurious, given their (k,) expected row counts."""

    # The order of the components

    @abstractmethod
    def get_canonical_order(self, params: PackedParamsT) -> Array:
        """Return the (k,) permutation that sorts the components."""

    @abstractmethod
    def permute(self, params: PackedParamsT, order: Array) -> PackedParamsT:
        """Return the components `order[0]`, `order[1]` and so on."""

    @abstractmethod
    def compare_pairs(
        self, divergence: Divergence, reference: PackedParamsT, params: PackedParamsT
    ) -> Array:
        """Return the (k, k) divergences, with infinity for pairs that are not exchangeable."""


class HomogeneousComponents(Components[Params]):
    """`k` components of one family, which are evaluated under `jax.vmap`."""

    @property
    def family(self) -> Family:
        return self.families[0]

    def get_field_name(self, field: ComponentField) -> str:
        return field.name

    def from_fields(self, values: Sequence[Array]) -> Params:
        shared_fields = get_shared_fields(self.family)
        return self.family.Params(
            *(
                jnp.broadcast_to(value, (self.k, *value.shape)) if name in shared_fields else value
                for name, value in zip(self.family.Params.domains, values, strict=True)
            )
        )

    def to_fields(self, params: Params, weights: Array | None = None) -> list[Array]:
        def pool_field(value: Array) -> Array:
            return value[0] if weights is None else jnp.tensordot(weights, value, 1)

        shared_fields = get_shared_fields(self.family)
        return [
            pool_field(value) if name in shared_fields else value
            for name, value in params.as_dict().items()
        ]

    def map(self, function: Callable[..., T], *packed: object, data: Data | None = None) -> T:
        unmapped = [self.family] if data is None else [self.family, data]
        return jax.vmap(lambda *values: function(*unmapped, *values))(*packed)

    def pack(self, values: Sequence[T]) -> T:
        return _stack_trees(values)

    def unpack(self, params: Params) -> list[Params]:
        return [jax.tree.map(itemgetter(j), params) for j in range(self.k)]

    def stack(self, packed: Array) -> Array:
        return packed

    def check_values(self, data: Data) -> Iterable[ValidationRule]:
        return combine(SupportsValueChecks, [hooks.check_values(self.family, data)])

    def choose_units(self, data: Data) -> Units:
        return self.family.units(data)

    def compute_features(self, data: Data) -> object:
        return hooks.compute_features(self.family, data)

    def infer(self, params: Params, data: Data) -> tuple[Array, object]:
        return self.map(_infer_component, params, data=data)

    def make_start(self, key: Array, data: Data, is_first_start: bool) -> tuple[Array, Params]:
        groups = partition_rows(self.family, key, data, self.k, is_first_start)  # (k, rows)
        sizes = (smooth_assignments(groups) if self.family.measure == "discrete" else groups).sum(1)
        return sizes / sizes.sum(), self.family.start(data, groups)

    def select_start_rows(self, key: Array, data: Data) -> Data:
        return data

    def start_from_groups(self, key: Array, data: Data, groups: Array) -> Params:
        return jax.vmap(lambda x: self.family.init(key, replace(data, weights=x)))(groups)

    def has_spurious_component(self, params: Params, counts: Array) -> Array:
        is_spurious = find_spurious_components(self.family, params, counts)
        return combine(SupportsSpuriousComponents, is_spurious)

    def get_canonical_order(self, params: Params) -> Array:
        return jnp.argsort(self.map(get_sort_key, params))

    def permute(self, params: Params, order: Array) -> Params:
        return jax.tree.map(itemgetter(order), params)

    def compare_pairs(self, divergence: Divergence, reference: Params, params: Params) -> Array:
        def compute_row(expected: Params) -> Array:
            return self.map(lambda family, actual: divergence(family, expected, actual), params)

        return jax.vmap(compute_row)(reference)


class HeterogeneousComponents(Components[ParamsTuple]):
    """One component of each family, in the order given."""

    def __init__(self, families: Sequence[Family]) -> None:
        self.families, self.k = tuple(families), len(families)
        names_by_measure = {family.measure: type(family).__name__ for family in families}
        if {"continuous", "discrete"} <= names_by_measure.keys():
            raise ValueError(
                f"{names_by_measure['continuous']} has a density and "
                f"{names_by_measure['discrete']} has probabilities, which cannot be mixed. "
                "Use only continuous or only discrete families, or a PointMass."
            )
        for family in families:
            if shared_fields := get_shared_fields(family):
                raise ValueError(
                    f"{family!r} shares {shared_fields[0]} between components, which a list of "
                    "families does not support. Use Mixture(family, k), or covariance='full'."
                )

    def get_field_name(self, field: ComponentField) -> str:
        return f"{field.name}_{field.family_index}"

    def from_fields(self, values: Sequence[Array]) -> ParamsTuple:
        return tuple(self.group_by_family(values))

    def to_fields(self, params: ParamsTuple, weights: Array | None = None) -> list[Array]:
        return jax.tree.leaves(params)

    def map(
        self, function: Callable[..., T], *packed: PyTree, data: Data | None = None
    ) -> tuple[T, ...]:
        if data is not None:
            features = data.features(self.compute_features)
            packed = ([replace(data, _features=entry) for entry in features], *packed)
        return tuple(function(*values) for values in zip(self.families, *packed, strict=True))

    def pack(self, values: Sequence[T]) -> tuple[T, ...]:
        return tuple(values)

    def unpack(self, params: ParamsTuple) -> list[Params]:
        return list(params)

    def stack(self, packed: Sequence[Array]) -> Array:
        return jnp.stack(packed)

    def check_values(self, data: Data) -> Iterable[ValidationRule]:
        """A row must be in the support of some component, and of its own if it has a label."""
        exclusion_masks, reasons = [], []
        for j, family in enumerate(self.families):
            is_excluded = data.weights < -jnp.inf  # all False, in the array library of `data`
            for is_invalid, message in hooks.check_values(family, data):
                is_cell_mask = is_invalid.ndim == data.values.ndim
                is_excluded = is_excluded | (is_invalid.any(-1) if is_cell_mask else is_invalid)
                if not isinstance(family, ConstantFamily):
                    reasons.append(message)
            if data.labels is not None:
                message = f"the row is outside the support of component {j}. Change its label"
                yield is_excluded & (data.labels == j), message
            exclusion_masks.append(is_excluded)
        message = ": ".join(["the row is outside the support of every component", *reasons[:1]])
        yield reduce(and_, exclusion_masks), message

    def choose_units(self, data: Data) -> Units:
        symmetries = reduce(and_, (family.symmetries for family in self.families))
        regression_symmetries = [
            family.symmetries for family in self.families if "covariates" in family.requires
        ]
        if regression_symmetries:
            symmetries |= reduce(and_, regression_symmetries) & COVARIATE_SYMMETRIES
        # The Jacobian term of Q covers either all missing cells or none, so the families must
        # agree on `imputes_missing_values` for the data to be scaled.
        imputation_flags = {
            resolve_model(family).imputes_missing_values for family in self.families
        }
        if not data.complete and len(imputation_flags) > 1:
            symmetries -= {"scale", "columns"}
        return choose_shared_units(self.families, data, symmetries)

    def compute_features(self, data: Data) -> tuple[object, ...]:
        features = [hooks.compute_features(family, data) for family in self.families]
        return combine_mapped(SupportsFeatures, features, self.pack)

    def infer(self, params: ParamsTuple, data: Data) -> tuple[Array, object]:
        log_densities, latent = zip(*self.map(_infer_component, params, data=data), strict=True)
        pairs = list(zip(self.families, log_densities, strict=True))
        # A continuous family gives probability 0 to the exact value of an atom.
        is_atom = _find_atom_rows([x for family, x in pairs if family.measure == "atom"], data)
        masked = [
            jnp.where(is_atom, -jnp.inf, x) if family.measure == "continuous" else x
            for family, x in pairs
        ]
        return jnp.stack(masked), latent

    def make_start(self, key: Array, data: Data, is_first_start: bool) -> tuple[Array, ParamsTuple]:
        """The fitted components partition the rows, and the constant ones share a weight of 0.2."""
        fitted = [j for j, is_fitted in enumerate(self.is_fitted) if is_fitted]
        starts = self._initialize_constants(key, data)
        weights = jnp.full(self.k, 0.2 / max(len(starts), 1))
        if fitted:
            rows = _rank_labels(self.select_start_rows(key, data), fitted)
            partitions = (
                partition_rows(self.families[j], key, rows, len(fitted), is_first_start)
                for j in fitted
            )
            groups = combine(SupportsPartitioning, partitions)  # (fitted components, rows)
            for group_index, j in enumerate(fitted):
                group_starts = self.families[j].start(rows, groups)
                starts[j] = jax.tree.map(itemgetter(group_index), group_starts)
            fitted_weights = 0.8 * smooth_assignments(groups).sum(1) / groups.sum()
            weights = weights.at[jnp.array(fitted)].set(fitted_weights)
        return weights / weights.sum(), tuple(starts[j] for j in range(self.k))

    def _initialize_constants(self, key: Array, data: Data) -> dict[int, Params]:
        return {j: x.init(key, data) for j, x in enumerate(self.families) if not self.is_fitted[j]}

    def select_start_rows(self, key: Array, data: Data) -> Data:
        if self.leading_family.measure != "continuous":
            return data
        atom_log_densities = [
            self.families[j].log_density(params, data)
            for j, params in self._initialize_constants(key, data).items()
            if self.families[j].measure == "atom"
        ]
        is_atom = _find_atom_rows(atom_log_densities, data)
        return replace(data, weights=jnp.where(is_atom, 0, data.weights))

    def start_from_groups(self, key: Array, data: Data, groups: Array) -> ParamsTuple:
        constants = self._initialize_constants(key, data)
        is_used = self.select_start_rows(key, data).weights > 0
        return tuple(
            constants[j]
            if j in constants
            else family.init(key, replace(data, weights=jnp.where(is_used, groups[j], 0)))
            for j, family in enumerate(self.families)
        )

    def has_spurious_component(self, params: ParamsTuple, counts: Array) -> Array:
        """Each component is compared only with those whose family has the same structure."""
        results = []
        for indices in dict.fromkeys(map(self._find_same_structure, range(self.k))):
            stacked = _stack_trees([params[j] for j in indices])
            family = self.families[indices[0]]
            results.append(find_spurious_components(family, stacked, counts[jnp.array(indices)]))
        return combine(SupportsSpuriousComponents, jnp.concatenate(results))

    def _find_same_structure(self, j: int) -> tuple[int, ...]:
        # A family may record its fixed entries, which do not make it a different distribution.
        families = [hooks.apply_fixed_entries(family, {}) for family in self.families]
        structures: list[object] = [jax.tree.structure(family) for family in families]
        return tuple(i for i, structure in enumerate(structures) if structure == structures[j])

    def _find_exchangeable(self, j: int) -> tuple[int, ...]:
        """Return the indices of the components that can be exchanged with component `j`."""
        has_settings = bool(hooks.get_known_values(self.families[j])) or not self.is_fitted[j]
        return (j,) if has_settings else self._find_same_structure(j)

    def get_canonical_order(self, params: ParamsTuple) -> Array:
        return jnp.arange(self.k)

    def permute(self, params: ParamsTuple, order: Array) -> ParamsTuple:
        def select_source(j: int) -> Params:
            candidates = self._find_exchangeable(j)
            conditions = [order[j] == i for i in candidates]
            return jax.tree.map(
                lambda default, *choices: jnp.select(conditions, choices, default),
                params[j],
                *(params[i] for i in candidates),
            )

        return tuple(select_source(j) for j in range(self.k))

    def compare_pairs(
        self, divergence: Divergence, reference: ParamsTuple, params: ParamsTuple
    ) -> Array:
        costs = jnp.full((self.k, self.k), jnp.inf)
        for i, family in enumerate(self.families):
            for j in self._find_exchangeable(i):
                costs = costs.at[i, j].set(divergence(family, reference[i], params[j]))
        return costs


def _rank_labels(data: Data, fitted: list[int]) -> Data:
    """Index the labels into `fitted`, and give weight 0 to the rows of any other component."""
    if (labels := data.labels) is None:
        return data
    ranks = sum(jnp.where(labels == j, i + 1, 0) for i, j in enumerate(fitted)) - 1
    weights = jnp.where((labels >= 0) & (ranks < 0), 0, data.weights)
    return replace(data, weights=weights, labels=jnp.asarray(ranks, labels.dtype))


def _infer_component(family: Family, data: Data, params: Params) -> tuple[Array, object]:
    return family.infer(params, data)


def _find_atom_rows(atom_log_densities: Sequence[Array], data: Data) -> Array | bool:
    """Return a (rows,) mask of the observed rows that equal an atom, or False without atoms."""
    if not atom_log_densities:
        return False
    matches = [log_density == 0 for log_density in atom_log_densities]
    return reduce(or_, matches) & ~jnp.isnan(data.values).all(1)


def make_components(
    family: Family | Sequence[Family], k: int | None
) -> HomogeneousComponents | HeterogeneousComponents:
    """Validate the arguments of a composite model, and return its components."""
    is_list = isinstance(family, list | tuple)
    families = []
    for item in family if isinstance(family, list | tuple) and family else [family]:
        if not isinstance(item, Family):
            raise TypeError(
                f"family must be a family such as Gaussian(), or a list of them, not {item!r}."
            )
        families.append(item)
    if is_list:
        if k is not None:
            raise TypeError(f"A list has one component for each family, but k={k!r}. Omit k.")
        return HeterogeneousComponents(families)
    if isinstance(family, ConstantFamily):
        raise ValueError(
            f"Components of {family!r} would all be the same, because it has no free parameters. "
            "Pass it in a list with another family."
        )
    component_count = parse_positive_integer("k, the number of components,", k)
    return HomogeneousComponents(tuple(families), component_count)
