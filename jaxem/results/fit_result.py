"""One fit, or a batch of fits."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import chain, product
from typing import Any, Literal, cast

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxem.core.accelerators import Accelerator
from jaxem.core.history import History
from jaxem.core.model import Model
from jaxem.core.params import Layout, Params
from jaxem.core.status import DIVERGENCE_ADVICE, Status
from jaxem.inputs.column_metadata import ColumnMetadata
from jaxem.inputs.group_keys import make_key_columns
from jaxem.inputs.parameter_labels import AxisLabels, attach_labels, find_dataset_order
from jaxem.inputs.parameters import flatten_fields
from jaxem.inputs.tree_utils import index_tree
from jaxem.inputs.validation import has_issue
from jaxem.results.batchable import BatchableResult, BatchIndex, ScalarOrArray
from jaxem.results.formatting import format_html_table, format_labeled_array, format_range

FrameBackend = Literal["pandas", "polars", "pyarrow"]


@dataclass(frozen=True, repr=False, eq=False)
class Fit(BatchableResult):
    """The result of `fit`, or of `fit_batch` with a leading axis of datasets on every array.

    Attributes:
        model: the model that was fitted, with its prior.
        layout: the shapes of the parameters, and which entries were fixed.
        params: a ``model.Params`` of float64 NumPy arrays. It is NaN where the data were invalid.
        log_likelihood: the total log-likelihood of exactly `params`, with all constants.
        objective: what the fit maximized: `log_likelihood`, plus the log prior if there is one.
        status: how the fit ended: a `Status`, or in a batch an array of their integers.
        n_steps: the evaluations of the EM map that led to `params`, including rejected proposals,
            and any Newton steps.
        n_likelihood_evaluations: the passes over the data, each of which also gives the likelihood.
            There is one more than `n_steps`, and one for each step that failed or was repeated in
            a higher precision. Under "auto", a Newton iteration adds one for each point that it
            tries, and one for a dense Hessian or for each Hessian-vector product.
        n_observations: the sample size in the BIC.
        n_starts: the number of starts that ran, including split-and-merge moves. It is 0 if none
            did, or if the fit comes from a file that does not record it.
        n_starts_at_maximum: how many of them ended within 0.02 nats of `objective`, except
            moves that started from that maximum.
        message: the meaning of the status and its remedy, or for invalid data the cause.
        history: a `History`, if one was requested.
        accelerator: the accelerator that was used, or None for plain EM.
        dtype: the precision that was requested for the steps.
        naming: the column names that came with data frames.
        keys: after `fit_groups`, the values of each key column by its name.
    """

    model: Model
    layout: Layout
    params: Params
    log_likelihood: ScalarOrArray
    objective: ScalarOrArray
    status: ScalarOrArray
    n_steps: ScalarOrArray
    n_likelihood_evaluations: ScalarOrArray
    n_observations: ScalarOrArray
    n_starts: ScalarOrArray
    n_starts_at_maximum: ScalarOrArray
    message: ScalarOrArray
    history: History | None = None
    accelerator: Accelerator | None = None
    dtype: DTypeLike = np.float64
    naming: ColumnMetadata = field(default_factory=ColumnMetadata)
    keys: dict[str, np.ndarray] | None = None

    _shared_fields = ("model", "layout", "accelerator", "dtype", "naming")

    def __post_init__(self) -> None:
        if self.naming.columns or self.keys:
            vars(self).update(params=attach_labels(self.params, self.axis_labels))
        if self.batched:
            return
        vars(self).update(status=Status(self.status), n_steps=int(self.n_steps))
        if self.history is not None:
            history = jax.tree.map(lambda rows: rows[: self.n_steps + 1], self.history)
            vars(self).update(history=history._replace(q=history.q[: self.n_steps]))

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.status)

    @property
    def axis_labels(self) -> AxisLabels:
        """The column names and the keys, which `params` carries too."""
        keys = self.keys if self.batched else self.keys and make_key_columns(self.keys)
        return AxisLabels(self.naming, keys, self.batched)

    @property
    def converged(self) -> np.ndarray:
        """Whether the status is CONVERGED."""
        return np.equal(self.status, Status.CONVERGED)

    @property
    def n_parameters(self) -> ScalarOrArray:
        """The number of free parameters."""
        count = self.layout.n_coordinates - self.layout.n_unidentified
        return np.full(self._batch_shape, count) if self.batched else count

    @property
    def bic(self) -> ScalarOrArray:
        """-2 log-likelihood + parameters × log(observations) (Schwarz, 1978). Lower is better."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return -2 * self.log_likelihood + self.n_parameters * np.log(self.n_observations)

    @property
    def aic(self) -> ScalarOrArray:
        """-2 log-likelihood + 2 × parameters (Akaike, 1974). Lower is better."""
        return -2 * self.log_likelihood + 2 * self.n_parameters

    @property
    def names(self) -> list[str]:
        """The name of every entry of the parameters, using a frame's column names."""
        return self.naming.get_entry_names(self.model, self.layout)

    def updated(self, which: BatchIndex, fits: "Fit") -> "Fit":
        """Return a copy with `fits` in place of ``self[which]``, paired by any keys."""
        order, combined = np.arange(len(self)), concatenate([self, fits])
        if (count := np.size(order[which])) != len(combined) - len(self):
            raise ValueError(
                f"which selects {count} fits, but fits has {len(combined) - len(self)}. Pass one "
                "replacement for each."
            )
        replacements = np.arange(count)
        if count and self.keys and (keys := fits.axis_labels.keys):
            selected_keys = index_tree(self.keys, np.ravel(order[which]))
            replacements = find_dataset_order(keys, selected_keys, "fits")
        order[which] = len(self) + replacements.reshape(np.shape(order[which]))
        return replace(combined[order], keys=self.keys)

    def to_frame(self, backend: FrameBackend | None = None) -> Any:
        """Return a data frame with one row for each fit: its keys, its status and its parameters.

        Args:
            backend: the library to use. By default, that of the data, or else pandas.
        """
        import narwhals as nw

        backend = backend or cast(FrameBackend, self.naming.backend or "pandas")
        if backend in ("pandas", "polars", "pyarrow") and not find_spec(backend):
            raise ModuleNotFoundError(f"to_frame needs {backend}. Run: pip install {backend}")
        columns = {n: x.tolist() if x.dtype == object else x for n, x in self._tabulate().items()}
        return nw.from_dict(columns, backend=backend).to_native()

    def tally(self, statuses: Iterable[Status]) -> Iterator[str]:
        """Yield a line for each of `statuses` in the batch, with its first dataset's message."""
        has_diverged = self.message == DIVERGENCE_ADVICE
        for status, is_included in product(statuses, (~has_diverged, has_diverged)):
            if not len(indices := np.flatnonzero((self.status == status) & is_included)):
                continue
            line, first = f"{len(indices):,} {status.name}.", indices[0]
            if status != Status.CONVERGED:
                keys = ", ".join(f"{name}={x[first]}" for name, x in (self.keys or {}).items())
                line += f" Dataset {first}{f' ({keys})' * bool(keys)}: {self.message[first]}"
            yield line

    def _tabulate(self) -> dict[str, np.ndarray]:
        fits = concatenate([self])
        statistics = {"status": np.array([status.name for status in Status], object)[fits.status]}
        for name in ("n_steps", "n_observations", "log_likelihood", "objective", "bic"):
            if name != "objective" or self.model.prior:
                statistics[name] = getattr(fits, name)
        entries = flatten_fields(self.layout, fits.params.as_dict()).T
        columns = {str(name): fits.keys[str(name)] for name in self.naming.by} if fits.keys else {}
        for name, column in [*statistics.items(), *zip(self.names, entries, strict=True)]:
            while name in columns:  # a key column keeps its name
                name += "_"
            columns[name] = column
        return columns

    def _repr_html_(self) -> str:
        if self.batched:
            return format_html_table(repr(self), self._tabulate())
        estimates = flatten_fields(self.layout, self.params.as_dict())[0].tolist()
        caption = "\n".join(self._format_header())
        return format_html_table(caption, {"parameter": self.names, "estimate": estimates})

    def __repr__(self) -> str:
        return "\n".join(self._format_batch() if self.batched else self._format_single())

    def _format_header(self) -> Iterator[str]:
        yield f"{self.model!r}: {self.status.name} after {self.n_steps} steps"
        if not self.converged:
            yield f"  {self.message}"
        yield (
            f"  log-likelihood {self.log_likelihood:.4f}, BIC {self.bic:.4f}; "
            f"{self.n_parameters} parameters, {self.n_observations:,.10g} observations"
        )
        if self.n_starts > 1 and self.n_starts_at_maximum == 1:
            yield f"  only 1 of {self.n_starts} starts reached this maximum; a better one may exist"
        if self.objective != self.log_likelihood and np.isfinite(self.objective):
            yield f"  with the log prior, {self.objective:.4f}"

    def _format_single(self) -> Iterator[str]:
        yield from self._format_header()
        for array_name, names in self.naming.columns.items():
            yield f"  {array_name}: {', '.join(names[:12])}{', ...' * (len(names) > 12)}"
        width = max(map(len, self.params.domains))
        for name, value in self.params.as_dict().items():
            yield format_labeled_array(f"  {name:{width}}  ", np.asarray(value))

    def _format_batch(self) -> Iterator[str]:
        yield f"{len(self):,} fits of {self.model!r}"
        yield from (f"  {line}" for line in self.tally(Status))
        if (is_finite := np.isfinite(self.log_likelihood)).any():
            yield f"  steps           {format_range(self.n_steps[is_finite])}"
            yield f"  log-likelihood  {format_range(self.log_likelihood[is_finite])}"


def concatenate(fits: Iterable[Fit]) -> Fit:
    """Join fits and batches of fits into one batch.

    Args:
        fits: results with the same model, prior, fixed entries and columns.

    Returns:
        A batch in the order given. It has a history, or keys, if all of `fits` do.
    """
    if not (parts := list(fits)) or not all(isinstance(part, Fit) for part in parts):
        raise TypeError("fits must be a list of one or more results of fit or fit_batch.")
    first = next((part for part in parts if part.naming.columns), parts[0])
    for part in parts:
        _require_same_model(first, part)
    has_keys = all(part.keys and part.keys.keys() == (first.keys or {}).keys() for part in parts)
    has_history = all(part.history for part in parts)
    history_length = max(np.max(part.n_steps, initial=0) for part in parts) + 1

    def to_batched_fields(part: Fit) -> dict[str, Any]:
        arrays = part._get_dataset_fields() | {"keys": None}
        arrays |= {"message": np.array(part.message, object), "status": np.int8(part.status)}
        keys = part.axis_labels.keys if has_keys else None
        if not part.batched:
            arrays = jax.tree.map(lambda x: np.asarray(x)[None], arrays)
        history = None
        if has_history:
            history = jax.tree.map(lambda x: _resize_steps(x, history_length), arrays["history"])
            history = history._replace(q=history.q[:, :-1])
        return arrays | {"keys": keys, "history": history}

    return replace(
        first,
        **jax.tree.map(_concatenate_columns, *map(to_batched_fields, parts)),
        accelerator=next((part.accelerator for part in parts if part.accelerator), None),
        dtype=min(np.dtype(part.dtype) for part in parts),
    )


def is_same_model(first: Model, second: Model) -> bool:
    """Return whether the two have the same type and settings."""
    leaves, structures = zip(*map(jax.tree.flatten, (first, second)), strict=True)
    return structures[0] == structures[1] and all(map(np.array_equal, *leaves))


def _require_same_model(first: Fit, second: Fit) -> None:
    columns = first.naming.columns, second.naming.columns
    if (
        (all(columns) and columns[0] != columns[1])
        or first.layout != second.layout
        or not is_same_model(first.model, second.model)
    ):
        raise ValueError(
            f"A batch has one model, prior and set of fixed entries, but {first.model!r} and "
            f"{second.model!r} differ in one of these, or in their columns. Use separate batches."
        )


def _concatenate_columns(*arrays: np.ndarray) -> np.ndarray:
    if {"O"} < (kinds := {x.dtype.kind for x in arrays}) and kinds & {"m", "M"}:
        return np.fromiter(chain(*arrays), object)  # NumPy would cast nanosecond keys to integers
    return np.concatenate(arrays)


def _resize_steps(array: np.ndarray, length: int) -> np.ndarray:
    """Truncate axis 1 to `length`, or pad it with NaN."""
    padding = [(0, 0), (0, length), *[(0, 0)] * (array.ndim - 2)]
    return np.pad(array, padding, constant_values=np.nan)[:, :length]


def make_messages(status: np.ndarray, issues: np.ndarray, metadata: ColumnMetadata) -> np.ndarray:
    """Return each dataset's `Fit.message`."""
    messages = np.array([member.advice for member in Status], object)[status]
    is_invalid = has_issue(issues)
    messages[is_invalid] = [issue.format(metadata.columns) + "." for issue in issues[is_invalid]]
    return messages
