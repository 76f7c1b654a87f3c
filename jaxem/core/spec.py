"""The static facts about a model that the engine reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from jaxem.core.domains import Domain
from jaxem.core.model import Model


@dataclass(frozen=True)
class FieldSpec:
    """One field of a model's parameters.

    Attributes:
        domain: the set in which it lies.
        constant: True if it is never fitted, or a mask of its entries that are always 0.
        is_known: whether its value is a setting of the model.
        is_separable: whether fixing all of it leaves the M step of the other fields unchanged.
        is_proportion: whether any of its entries can be fixed without solving the M step.
        column_axes: for each trailing axis, the array of `Data` whose columns it indexes.
    """

    domain: Domain
    constant: bool | np.ndarray
    is_known: bool
    is_separable: bool
    is_proportion: bool
    column_axes: tuple[str | None, ...]


@dataclass(frozen=True)
class ModelSpec:
    """A model's declarations, with defaults filled in. `jaxem.capabilities` defines the flags."""

    fields: Mapping[str, FieldSpec]
    has_q: bool
    has_m_step: bool
    vector_is_row: bool
    values_are_counts: bool
    imputes_missing_values: bool
    has_complete_data_variant: bool
    is_monotone: bool


_SPEC_CACHE: WeakKeyDictionary[Model, ModelSpec] = WeakKeyDictionary()


def resolve_model(model: Model) -> ModelSpec:
    """Return the `ModelSpec` of `model`. A model is frozen, so the result is cached."""
    if (spec := _SPEC_CACHE.get(model)) is None:
        spec = _SPEC_CACHE[model] = ModelSpec(
            fields=_resolve_fields(model),
            has_q=_overrides(model, "q"),
            has_m_step=_overrides(model, "m_step"),
            vector_is_row=getattr(model, "vector_is_row", False),
            values_are_counts=getattr(model, "values_are_counts", False),
            imputes_missing_values=getattr(model, "imputes_missing_values", False),
            has_complete_data_variant=getattr(model, "has_complete_data_variant", False),
            is_monotone=getattr(model, "is_monotone", True),
        )
    return spec


def _overrides(model: Model, name: str) -> bool:
    return hasattr(model, name) and getattr(type(model), name) is not getattr(Model, name)


def _resolve_fields(model: Model) -> dict[str, FieldSpec]:
    constants = getattr(model, "constants", {})
    known = getattr(model, "known", {})
    separable_fields = getattr(model, "separable_fields", ())
    proportion_fields = getattr(model, "proportion_fields", ())
    column_axes = getattr(model, "column_axes", {})
    return {
        name: FieldSpec(
            domain=domain,
            constant=constants.get(name, False),
            is_known=name in known,
            is_separable=name in separable_fields,
            is_proportion=name in proportion_fields,
            column_axes=column_axes.get(name, ()),
        )
        for name, domain in model.Params.domains.items()
    }
