"""Deciding where each scalar of a trace is computed: before the kernel, in a sweep, or after it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from jaxem.fusion.graph import (
    ARITHMETIC,
    COMPARISONS,
    Dependence,
    Graph,
    NotFusableError,
    Scalar,
    collect_scalars,
    find_inputs,
)

_CHEAP_OPERATIONS = (*COMPARISONS, *ARITHMETIC, "and", "or", "not", "select", "constant")


@dataclass
class Sweep:
    """One loop of the kernel over the rows.

    Attributes:
        is_reverse: whether it runs from the last row to the first.
        states: the states that it carries, each with its initial value and its update.
        sums: the sums that it accumulates.
        stores: the scalars that it writes for each row.
    """

    is_reverse: bool
    states: dict[Scalar, tuple[Scalar, Scalar]] = field(default_factory=dict)
    sums: list[Scalar] = field(default_factory=list)
    stores: list[Scalar] = field(default_factory=list)

    @property
    def roots(self) -> list[Scalar]:
        """The updates of the states, the terms of the sums, and the stores, in that order."""
        updates = [update for _, update in self.states.values()]
        return [*updates, *(total.operands[0] for total in self.sums), *self.stores]


class Schedule:
    """The inputs, the loops and the outputs of a kernel.

    A later sweep reads the stored states of the earlier ones, and recomputes everything else.

    Args:
        graph: the graph of the scalars.
        totals: the results that have no axis of rows.
        row_results: the results that have one.

    Attributes:
        coefficients: the scalars that depend on no row, which each thread reads once.
        columns: the scalars that depend on no parameter, which are read for each row.
        sweeps: the loops, in order.
        sums: the sums of all sweeps.
        stores: the stores of all sweeps.
        operation_count: the number of operations on one row, in all sweeps.
    """

    def __init__(self, graph: Graph, totals: Iterable[Scalar], row_results: list[Scalar]) -> None:
        self._graph = graph
        self._get_level = cache(self._compute_level)
        self.sums = [x for x in collect_scalars(totals, _is_sum) if _is_sum(x)]
        states, scalars = self._find_states([*(x.operands[0] for x in self.sums), *row_results])
        if any(Dependence.SUMS in x.dependence for x in scalars):
            raise NotFusableError("a term for one row depends on a sum over the rows")

        sweeps = {level: Sweep(is_reverse=level % 2 == 1) for level in range(len(states) * 2 + 1)}
        for state in states:
            sweeps[self._get_level(state)].states[state] = self._get_definition(state)
        for total in self.sums:
            sweeps[self._find_level(total.operands)].sums.append(total)
        for scalar in dict.fromkeys(row_results):
            sweeps[self._find_level([scalar])].stores.append(scalar)
        for sweep in sweeps.values():
            for state in find_inputs(sweep.roots, set(states) - sweep.states.keys()):
                if state not in (stores := sweeps[self._get_level(state)].stores):
                    stores.append(state)
        self.sweeps = [sweep for sweep in sweeps.values() if sweep.roots]
        self.stores = [x for sweep in self.sweeps for x in sweep.stores]

        self.coefficients = [x for x in scalars if _is_invariant(x) and not x.is_constant]
        self.columns = _choose_columns([x for x in scalars if x.dependence == Dependence.ROWS])
        inputs = {*self.coefficients, *self.columns}
        self.operation_count = sum(
            bool(x.operands) and x not in inputs
            for sweep in self.sweeps
            for x in collect_scalars(sweep.roots, inputs.__contains__)
        )

    def _get_definition(self, state: Scalar) -> tuple[Scalar, Scalar]:
        recurrence = self._graph.recurrences[state]
        index = recurrence.states.index(state)
        return recurrence.initial[index], recurrence.updates[index]

    def _find_states(self, roots: list[Scalar]) -> tuple[list[Scalar], list[Scalar]]:
        """Return the states that `roots` need, and the scalars down to the kernel's inputs."""
        states: list[Scalar] = []
        while True:
            definitions = [x for state in states for x in self._get_definition(state)]
            scalars = collect_scalars([*roots, *definitions], _is_computed_outside)
            if len(states) == len(states := [x for x in scalars if x.operation == "state"]):
                return states, scalars

    def _find_level(self, roots: Iterable[Scalar]) -> int:
        """Return the first sweep that can compute `roots`. Odd sweeps run in reverse."""
        states = find_inputs(roots, self._graph.recurrences)
        return max(map(self._get_level, states), default=0)

    def _compute_level(self, state: Scalar) -> int:
        recurrence = self._graph.recurrences[state]
        used_states = find_inputs(recurrence.updates, self._graph.recurrences)
        level = self._find_level(x for x in used_states if x not in recurrence.states)
        return level + (level % 2 != recurrence.is_reverse)


def _is_sum(scalar: Scalar) -> bool:
    return scalar.operation == "sum"


def _is_invariant(scalar: Scalar) -> bool:
    return Dependence.ROWS not in scalar.dependence


def _is_computed_outside(scalar: Scalar) -> bool:
    return _is_invariant(scalar) or scalar.dependence == Dependence.ROWS


def _choose_columns(required: list[Scalar]) -> list[Scalar]:
    """Return the scalars to compute in advance, from which all those `required` follow cheaply."""

    def find_leaves(scalar: Scalar) -> list[Scalar]:
        def is_leaf(x: Scalar) -> bool:
            return x in columns or x.operation not in _CHEAP_OPERATIONS

        return list(filter(is_leaf, collect_scalars([scalar], is_leaf)))

    columns: dict[Scalar, None] = {}
    for scalar in required:
        if all(x.operation == "cell" for x in find_leaves(scalar)):
            columns |= dict.fromkeys(find_leaves(scalar))
    for scalar in required:
        if not all(x in columns for x in find_leaves(scalar)):
            columns[scalar] = None
    return list(columns)
