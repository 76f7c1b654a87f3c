"""A graph of scalar operations on one row, with constants folded and duplicates merged.

A scalar is a Boolean or a number. Integers are represented as floating-point numbers.
"""

import operator
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from enum import Flag, auto

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MAX_SCALAR_COUNT = 30_000  # bounds the time spent on a model that is too wide to fuse


class NotFusableError(Exception):
    """The function is too large for one kernel, or uses an operation that a kernel lacks."""


class Dependence(Flag):
    """The inputs on which a scalar depends. A sum over the rows depends only on SUMS."""

    NONE = 0
    PARAMS = auto()
    ROWS = auto()
    SUMS = auto()


@dataclass(frozen=True, eq=False)
class Scalar:
    """One node of the graph.

    Attributes:
        index: its position in the order of creation, which is a topological order.
        operation: a key of `OPERATIONS`, or the kind of a node that is not elementwise.
        value: a constant's value, or the position of an input.
    """

    index: int
    operation: str
    operands: tuple["Scalar", ...]
    value: float
    is_boolean: bool
    dependence: Dependence

    @property
    def is_constant(self) -> bool:
        return self.operation == "constant"

    def equals(self, value: float) -> bool:
        return self.is_constant and self.value == value


@dataclass
class Recurrence:
    """The state of a scan along the rows. Each of `states` holds its value before the step."""

    is_reverse: bool
    states: list[Scalar]
    initial: list[Scalar]
    updates: list[Scalar]


Operations = Mapping[str, Callable[..., Array]]

# Each of these is the name of a primitive, and of the function in `lax` that applies it.
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
ARITHMETIC = ("add", "sub", "mul", "neg", "abs", "max", "min")
FUNCTIONS = (
    *("div", "rem", "pow", "floor", "ceil", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p"),
    *("sin", "cos", "tanh", "erf", "erfc", "lgamma", "digamma"),
)
OPERATIONS: Operations = {
    **{name: getattr(lax, name) for name in (*COMPARISONS, *ARITHMETIC, *FUNCTIONS)},
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "not": lax.bitwise_not,
    "select": lax.select,
    "next_row": lambda column: jnp.roll(column, -1),
    "previous_row": lambda column: jnp.roll(column, 1),
}

_FOLDS: Mapping[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in (*COMPARISONS, "add", "sub", "mul", "neg")},
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "sqrt", "exp", "log")},
    **{"max": np.maximum, "min": np.minimum, "div": np.divide, "rem": np.fmod},
    **{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not},
}
UNFOLDED_FUNCTIONS = frozenset(FUNCTIONS) - _FOLDS.keys()
_COMMUTATIVE = ("add", "mul", "max", "min", "eq", "ne", "and", "or")
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "and": True, "or": False}


class Graph:
    """Creates scalars. Equal expressions are the same object."""

    def __init__(self) -> None:
        self._scalars: dict[tuple[object, ...], Scalar] = {}
        self.recurrences: dict[Scalar, Recurrence] = {}  # by each of their states

    def make_node(
        self,
        operation: str,
        dependence: Dependence,
        operands: tuple[Scalar, ...] = (),
        value: float = 0,
        is_boolean: bool = False,
    ) -> Scalar:
        key = operation, operands, repr(value), is_boolean  # NaN equals itself only as text
        if key not in self._scalars:
            if (index := len(self._scalars)) > _MAX_SCALAR_COUNT:
                raise NotFusableError(f"one row takes more than {_MAX_SCALAR_COUNT} operations")
            self._scalars[key] = Scalar(index, operation, operands, value, is_boolean, dependence)
        return self._scalars[key]

    def make_constant(self, value: float) -> Scalar:
        is_boolean = isinstance(value, bool | np.bool_)
        return self.make_node("constant", Dependence.NONE, (), float(value), is_boolean)

    def make_sum(self, term: Scalar) -> Scalar:
        """Return the sum of `term` over the rows."""
        return term if term.equals(0) else self.make_node("sum", Dependence.SUMS, (term,))

    def make_recurrence(self, initial: list[Scalar], is_reverse: bool) -> Recurrence:
        """Return a recurrence whose `updates` the caller sets, as functions of its `states`."""
        recurrence = Recurrence(is_reverse, [], initial, [])
        for scalar in initial:
            dependence, position = Dependence.PARAMS | Dependence.ROWS, len(self.recurrences)
            state = self.make_node("state", dependence, (), position, scalar.is_boolean)
            recurrence.states.append(state)
            self.recurrences[state] = recurrence
        return recurrence

    def apply(self, operation: str, *arguments: Scalar | float) -> Scalar:
        """Return an elementwise operation. ``0 * x`` is not folded, because x may be NaN."""
        operands = [x if isinstance(x, Scalar) else self.make_constant(x) for x in arguments]
        if operation in _COMMUTATIVE:
            operands.sort(key=lambda x: (x.is_constant, x.index))
        first, last = operands[0], operands[-1]
        if operation in _FOLDS and all(x.is_constant for x in operands):
            with np.errstate(all="ignore"):
                return self.make_constant(_FOLDS[operation](*(x.value for x in operands)))
        if operation == "select" and (first.is_constant or operands[1] is last):
            return last if first.equals(False) else operands[1]
        if operation == "select" and last.is_boolean:
            if_false = self.apply("and", self.apply("not", first), last)
            return self.apply("or", self.apply("and", first, operands[1]), if_false)
        if operation in _RIGHT_IDENTITIES and last.equals(_RIGHT_IDENTITIES[operation]):
            return first
        if operation in ("and", "or") and last.is_constant:
            return last
        dependence = Dependence.NONE
        for operand in operands:
            dependence |= operand.dependence
        is_boolean = operation in COMPARISONS or last.is_boolean
        return self.make_node(operation, dependence, tuple(operands), 0, is_boolean)

    def to_number(self, scalar: Scalar) -> Scalar:
        return self.apply("select", scalar, 1, 0) if scalar.is_boolean else scalar


def collect_scalars(
    roots: Iterable[Scalar], is_leaf: Callable[[Scalar], bool] = lambda _: False
) -> list[Scalar]:
    """Return `roots` and everything that they use, down to the leaves, in topological order."""
    stack, visited = list(roots), set[Scalar]()
    while stack:
        if (scalar := stack.pop()) not in visited:
            visited.add(scalar)
            stack += () if is_leaf(scalar) else scalar.operands
    return sorted(visited, key=lambda scalar: scalar.index)


def find_inputs(roots: Iterable[Scalar], inputs: Container[Scalar]) -> list[Scalar]:
    """Return those of `inputs` that `evaluate_scalars` reads to compute `roots`."""
    return [x for x in collect_scalars(roots, inputs.__contains__) if x in inputs]


def evaluate_scalars(
    roots: list[Scalar],
    inputs: Mapping[Scalar, Array],
    zeros: Array,
    operations: Operations = OPERATIONS,
) -> list[Array]:
    """Evaluate `roots` elementwise on arrays with the shape and dtype of `zeros`.

    In `inputs` and in the results, a Boolean is the number 0 or 1.
    """
    values: dict[Scalar, Array] = {}
    for scalar in collect_scalars(roots, inputs.__contains__):
        if scalar in inputs or scalar.is_constant:
            value = inputs[scalar] if scalar in inputs else lax.full_like(zeros, scalar.value)
            values[scalar] = value != zeros if scalar.is_boolean else value
        else:
            values[scalar] = operations[scalar.operation](*(values[x] for x in scalar.operands))
    return [
        lax.select(values[x], lax.full_like(zeros, 1), zeros) if x.is_boolean else values[x]
        for x in roots
    ]
