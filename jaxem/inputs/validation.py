"""Finding the first invalid value of each dataset, on the host or on the device that holds it.

`issues` is always a (datasets,) object array that holds a `ValidationIssue` or None.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxem.core import hooks
from jaxem.core.data import Data
from jaxem.core.model import Model, is_grouped
from jaxem.core.rows import undo_sort
from jaxem.core.types import NumpyOrJaxArray, ValidationRule
from jaxem.core.validation import check_group_weights, check_weights, iterate_value_rules
from jaxem.core.validation_issue import ValidationIssue
from jaxem.inputs.array_function import array_function, get_namespace
from jaxem.inputs.batch import Batch
from jaxem.inputs.transfers import download, find_device
from jaxem.inputs.tree_utils import index_tree

_DIAGNOSED_ELEMENTS = 2**20  # in one tile


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Rule:
    """A rule whose mask has `shape` for each dataset: its rows if `has_rows`, then any columns."""

    message: str
    shape: tuple[int, ...]
    has_rows: bool

    def make_issue(self, flat_index: int, first_row_index: int) -> ValidationIssue:
        index = tuple(map(int, np.unravel_index(flat_index, self.shape)))
        if self.has_rows:
            return ValidationIssue(self.message, "values", first_row_index + index[0], index[1:])
        text = f"column $column: {self.message}" if index else self.message
        return ValidationIssue(text, column_indices=index)


class _Violations(NamedTuple):
    """For each dataset, the first of `rules` that it violates (or -1), and where in its mask."""

    rules: list[_Rule]
    rule_indices: NumpyOrJaxArray
    flat_indices: NumpyOrJaxArray


def find_issues(
    model: Model, tile: Data, requires_maximum: bool = True, first_row_index: int = 0
) -> np.ndarray:
    """Return the first issue of each dataset in `tile`.

    Unless `requires_maximum` is set, data that can be evaluated but not fitted are valid.
    """
    # Equal weights in the whole dataset are the usual case, and need no sort.
    checks_groups = is_grouped(model) and bool(download(_has_unequal_weights(tile.weights)))
    violations, options = None, (requires_maximum, checks_groups)
    if find_device(tile.values) and not (violations := _locate_on_device(model, tile, *options)):
        model, tile = download((model, tile))
    with np.errstate(invalid="ignore"):
        rules, rule_indices, flat_indices = violations or _locate_violations(model, tile, *options)
    issues = np.full(len(rule_indices), None)
    for i in np.flatnonzero(rule_indices >= 0):
        issues[i] = rules[rule_indices[i]].make_issue(int(flat_indices[i]), first_row_index)
    return issues


def _locate_on_device(
    model: Model, tile: Data, requires_maximum: bool, checks_groups: bool
) -> _Violations | None:
    """Return None for a custom model whose rules or messages need NumPy arrays."""
    try:
        violations = download(_compiled_violations(model, tile, requires_maximum, checks_groups))
    except (TypeError, IndexError, AttributeError):  # what NumPy code raises for a traced array
        return None
    rules, rule_indices, _ = violations
    messages = [rules[i].message for i in np.unique(rule_indices[rule_indices >= 0])]
    return None if any("Tracer" in message for message in messages) else violations


@array_function()
def _has_unequal_weights(weights: NumpyOrJaxArray) -> ArrayLike:
    return ((weights > 0) & (weights != weights.max(1)[:, None])).any()


def _locate_violations(
    model: Model, tile: Data, requires_maximum: bool, checks_groups: bool
) -> _Violations:
    xp, rules, is_used = get_namespace(tile.values), list[_Rule](), tile.weights > 0
    rule_indices = flat_indices = xp.full(len(is_used), -1)

    def record_rule(rule: ValidationRule, has_rows: bool, is_weighted: bool = False) -> None:
        nonlocal rule_indices, flat_indices
        is_invalid, message = xp.asarray(rule[0]), rule[1]
        if not _may_be_true(is_invalid):
            return
        if is_weighted:
            is_invalid = is_invalid & (is_used if is_invalid.ndim == 2 else is_used[..., None])
        flat = is_invalid.reshape(len(is_used), -1)
        is_first = flat.any(1) & (rule_indices < 0)
        rule_indices = xp.where(is_first, len(rules), rule_indices)
        flat_indices = xp.where(is_first, flat.argmax(1), flat_indices)
        rules.append(_Rule(message, is_invalid.shape[1:], has_rows))

    record_rule(check_weights(tile), has_rows=True)
    for rule in iterate_value_rules(model, tile):
        record_rule(rule, has_rows=True, is_weighted=True)
    if checks_groups:
        record_rule(_check_unsorted_group_weights(model, tile), has_rows=True)
    record_rule((~is_used.any(1), "all weights are 0. Give a row a positive weight"), False)
    for rule in _check_estimable(model, tile) if requires_maximum else ():
        record_rule(rule, has_rows=False)
    return _Violations(rules, rule_indices, flat_indices)


_compiled_violations = array_function("requires_maximum", "checks_groups")(_locate_violations)


def _may_be_true(mask: NumpyOrJaxArray) -> bool:
    """Return whether `mask` has a true entry, or is being traced and so may have one."""
    return bool(mask.any() if isinstance(mask, np.ndarray) else mask.size)


def _check_unsorted_group_weights(model: Model, tile: Data) -> ValidationRule:
    xp = get_namespace(tile.values)
    groups = xp.where(tile.weights > 0, 0 if tile.groups is None else tile.groups, np.inf)
    order = xp.argsort(groups, axis=1, stable=True)
    weights, groups = (xp.take_along_axis(x, order, 1) for x in (tile.weights, groups))
    is_invalid, message = check_group_weights(model, weights, groups)
    is_invalid = xp.pad(is_invalid, [(0, 0), (1, 0)])
    return undo_sort(is_invalid, order), message


def _check_estimable(model: Model, tile: Data) -> Iterator[ValidationRule]:
    if not tile.complete and _may_be_true(is_missing := tile.values != tile.values):
        is_empty_column = (is_missing | (tile.weights == 0)[..., None]).all(1)
        yield is_empty_column.all(1), "every value is missing. Pass at least one observed value"
        yield is_empty_column, "every value is missing. Drop the column"
    yield from hooks.check_estimable(model, tile)


def diagnose_datasets(model: Model, batch: Batch, indices: np.ndarray) -> np.ndarray:
    """Return why each dataset, on which every start failed, has no maximum, if the model can tell.

    A model's `diagnose` is written in NumPy, so these datasets are downloaded.
    """
    issues, row_count = np.full(len(indices), None), int(batch.lengths[indices].max())
    # Tiles of one size need one compilation on a device.
    tile_size = min(max(_DIAGNOSED_ELEMENTS // (row_count * batch.column_count), 1), len(batch), 64)
    for start in range(0, len(indices), tile_size):
        part = indices[start : start + tile_size]
        tile = download(batch.read_tile(np.resize(part, tile_size), row_count))
        for position, index in enumerate(part):
            dataset = index_tree(tile, position)
            arrays = index_tree(dataset, dataset.weights > 0).arrays()
            if batch.resolution[index] > np.finfo(float).eps:
                arrays["values"] = arrays["values"].astype(np.float32)
            issues[start + position] = hooks.diagnose_data(model, Data.from_arrays(arrays))
    return issues


def has_issue(issues: np.ndarray) -> np.ndarray:
    return issues.astype(bool)


def raise_if_invalid(batch: Batch, issues: np.ndarray) -> None:
    """Raise the issue of a single dataset. In a batch, an issue only sets that dataset's status."""
    if not batch.batched and issues[0]:
        raise ValueError(f"Invalid data: {issues[0].format(batch.metadata.columns)}.")
