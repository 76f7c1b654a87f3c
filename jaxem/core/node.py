"""Frozen pytrees whose structure is static and whose numbers are leaves."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import FrozenInstanceError, dataclass
from numbers import Integral
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import numpy as np

T = TypeVar("T")

# The names of a node's children, and its static attributes.
_NodeStructure = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]


@dataclass_transform()
class Node:
    """A frozen pytree whose annotated attributes are its constructor's arguments.

    Attributes that hold floats, arrays or other nodes are the pytree's children, so new values
    cause no compilation. Integers, strings and functions are static.
    """

    def __init_subclass__(cls) -> None:
        if any("ClassVar" not in str(hint) for hint in inspect.get_annotations(cls).values()):
            dataclass(cls, eq=False, repr=False)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            raise FrozenInstanceError(f"{type(self).__name__} is frozen. Use replace({name}=...).")
        declaration = getattr(self, "__dataclass_fields__", {}).get(name)
        if isinstance(value, list):
            value = tuple(value)
        if type(value) is int and declaration and declaration.type in (float, "float"):
            value = float(value)
        vars(self)[name] = value

    def __repr__(self) -> str:
        public = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(public)})"

    def get_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments that make this object, by name."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def replace(self, **changes: object) -> Self:
        """Return a copy in which the named attributes have new values."""
        result = copy.copy(self)
        for name, value in changes.items():
            if not hasattr(self, name):
                raise TypeError(f"{self!r} has no attribute {name!r} to replace.")
            vars(result).pop(name, None)
            setattr(result, name, value)
        return result

    def _flatten(self) -> tuple[list[object], _NodeStructure]:
        attributes = dict(vars(self))
        # An unflattened node records its children, because JAX may have put placeholders in them.
        recorded = attributes.pop("_children", ())
        names = tuple(n for n in sorted(attributes) if n in recorded or _is_child(attributes[n]))
        children = [attributes.pop(name) for name in names]
        return children, (names, tuple(sorted(attributes.items())))

    @classmethod
    def _unflatten(cls, structure: _NodeStructure, children: Iterable[object]) -> Self:
        names, static_attributes = structure
        node = object.__new__(cls)
        vars(node).update(static_attributes)
        vars(node).update(zip(names, children, strict=True), _children=names)
        return node


_NUMERIC_TYPES = (Node, float, np.floating, np.ndarray, jax.Array)
_STATIC_TYPES = (str, int, type(None))


def _is_child(value: object) -> bool:
    if isinstance(value, _STATIC_TYPES):  # fast paths: every compiled call flattens a model
        return False
    if isinstance(value, _NUMERIC_TYPES):
        return True
    if isinstance(value, tuple):
        return any(map(_is_child, value))
    leaves = jax.tree.leaves(value, is_leaf=lambda subtree: isinstance(subtree, Node))
    return any(isinstance(leaf, _NUMERIC_TYPES) for leaf in leaves)


def resolve_option(
    name: str, value: T | str, base_type: type[T], factories: Mapping[str, Callable[[], T]]
) -> T:
    """Return the option `value` if it is a `base_type`, or else build the one that it names."""
    if isinstance(value, base_type):
        return value
    if not isinstance(value, str) or value not in factories:
        raise ValueError(
            f"{name}={value!r} is unknown. Use one of {list(factories)}, "
            f"or an instance of jaxem.{base_type.__name__}."
        )
    return factories[value]()


def parse_positive_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)
