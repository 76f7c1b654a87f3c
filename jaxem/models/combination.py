"""The rules by which a composite model derives a capability from its components.

Each function takes the capability's protocol, and applies the `Combination` that it declares.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar, cast

import jax.numpy as jnp
from jax import Array

from jaxem.core.capabilities import COMBINATIONS, Combination
from jaxem.core.domains import Domain

T = TypeVar("T")
AssembledT = TypeVar("AssembledT")


class ComponentField(NamedTuple):
    """The field `name` of ``families[family_index]``, which is also a field of the composite."""

    family_index: int
    name: str
    domain: Domain


def _to_array(results: Iterable[Array]) -> Array:
    return results if isinstance(results, Array) else jnp.stack(list(results))


def _find_maximum(results: Iterable[Array]) -> Array:
    if not isinstance(results, Array):
        results = list(results)
        if not any(isinstance(result, Array) for result in results):
            return max(results)  # Python numbers stay static under `jax.jit`
    return _to_array(results).max()


_REDUCTIONS: dict[Combination, Callable[..., object]] = {
    Combination.SUM: lambda results: _to_array(results).sum(),
    Combination.MAXIMUM: _find_maximum,
    Combination.ALL: all,
    Combination.FIRST: lambda results: next((x for x in results if x is not None), None),
    Combination.CONCATENATE: chain.from_iterable,
}


def _get_rule(protocol: type, *expected_rules: Combination) -> Combination:
    if (rule := COMBINATIONS[protocol]) not in expected_rules:
        names = [expected.name for expected in expected_rules]
        raise TypeError(f"{protocol.__name__} declares {rule.name}, but expected one of {names}.")
    return rule


def combine(protocol: type, results: Iterable[T]) -> T:
    """Reduce the components' results by SUM, MAXIMUM, ALL, FIRST or CONCATENATE.

    `results` may be an array with a leading axis of components. FIRST and CONCATENATE are lazy.
    """
    return cast(T, _REDUCTIONS[_get_rule(protocol, *_REDUCTIONS)](results))


def combine_mapped(protocol: type, results: T, assemble: Callable[[T], AssembledT]) -> AssembledT:
    """Apply MAP: `assemble` puts the components' results into the composite's structure."""
    _get_rule(protocol, Combination.MAP)
    return assemble(results)


def combine_fields(
    protocol: type,
    results: Sequence[Mapping[str, T]],
    fields: Iterable[tuple[str, ComponentField]],
) -> dict[str, T]:
    """Apply PER_FIELD. The other arguments are those of `rename_fields`."""
    _get_rule(protocol, Combination.PER_FIELD)
    return rename_fields(results, fields)


def rename_fields(
    results: Sequence[Mapping[str, T]], fields: Iterable[tuple[str, ComponentField]]
) -> dict[str, T]:
    """Merge the families' entries under the composite's field names.

    Args:
        results: for each family, entries by its own field names.
        fields: the composite's name for each field. It is not read if there are no entries.
    """
    if not any(results):
        return {}
    return {
        name: results[field.family_index][field.name]
        for name, field in fields
        if field.name in results[field.family_index]
    }
