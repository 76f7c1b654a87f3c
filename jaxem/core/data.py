"""One dataset: a table of observations, and the arrays that belong to its rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias, TypedDict, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxem.core.array_specs import ARRAY_SPECS
from jaxem.core.frames import read_tables
from jaxem.core.kernel_config import DEFAULT_KERNEL_CONFIG, KernelConfig
from jaxem.core.types import ArrayInput, NumpyOrJaxArray, PyTree

FeaturesT = TypeVar("FeaturesT")

_STATIC = {"static": True}


class StaticFields(TypedDict, total=False):
    """The fields of `Data` that select a compiled program."""

    complete: bool | None
    max_group_count: int | None
    kernel_config: KernelConfig


class SequenceIndices(np.ndarray):
    """Group labels that only count the sequences of one `Data`, so other chunks repeat them."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Data:
    """A dataset with one row for each observation. A bare array is short for ``Data(array)``.

    In a batch each array has a leading axis of datasets, and an axis of length 1 is shared.
    A model's methods always receive `values` with two axes, and `weights` filled in.

    Attributes:
        values: (rows, columns), or (rows,) for one column. NaN is a missing value.
        weights: (rows,) frequencies. A row of weight 0 is ignored, whatever it contains.
        covariates: (rows, covariates), for a model that requires or accepts them.
        censored: (rows,): -1 where the true value is lower, +1 where it is higher, else 0.
        exposure: (rows,) or (rows, columns) multipliers of the rate of a count.
        trials: (rows,) or (rows, columns) numbers of trials of a binomial count.
        noise: known measurement errors: (rows,) or (rows, columns) variances, or
            (rows, columns, columns) covariances.
        labels: (rows,) component indices, or -1 where the component is unknown.
        groups: (rows,) labels of any type: each row's sequence, or its group in a mixed model.
        random: (rows, slopes) covariates whose slopes vary from group to group.
        complete: set by the engine to True if `values` is known to contain no NaN.
        max_group_count: set by the engine to an upper bound on the number of groups.
        kernel_config: the size limits of the programs that `jaxem.core` traces for this dataset.
            The other functions choose them from the device.
    """

    values: ArrayInput
    weights: ArrayInput = None
    covariates: ArrayInput = field(default=None, kw_only=True)
    censored: ArrayInput = field(default=None, kw_only=True)
    exposure: ArrayInput = field(default=None, kw_only=True)
    trials: ArrayInput = field(default=None, kw_only=True)
    noise: ArrayInput = field(default=None, kw_only=True)
    labels: ArrayInput = field(default=None, kw_only=True)
    groups: ArrayInput = field(default=None, kw_only=True)
    random: ArrayInput = field(default=None, kw_only=True)
    complete: bool | None = field(default=None, kw_only=True, repr=False, metadata=_STATIC)
    max_group_count: int | None = field(default=None, kw_only=True, repr=False, metadata=_STATIC)
    kernel_config: KernelConfig = field(
        default=DEFAULT_KERNEL_CONFIG, kw_only=True, repr=False, metadata=_STATIC
    )
    _features: PyTree = field(default=None, kw_only=True, repr=False)

    @classmethod
    def from_sequences(
        cls,
        sequences: Sequence[ArrayInput],
        weights: ArrayLike | None = None,
        *,
        covariates: Sequence[ArrayInput] | None = None,
        censored: Sequence[ArrayInput] | None = None,
        exposure: Sequence[ArrayInput] | None = None,
        trials: Sequence[ArrayInput] | None = None,
        noise: Sequence[ArrayInput] | None = None,
        labels: Sequence[ArrayInput] | None = None,
        random: Sequence[ArrayInput] | None = None,
    ) -> "Data":
        """Make one dataset from several sequences of any lengths.

        The keyword arguments are the per-row arrays of `Data`, each as a list like `sequences`.

        Args:
            sequences: a list of (steps, columns) or (steps,) arrays or frames.
            weights: (sequences,) frequencies.

        Returns:
            The concatenated rows, with each row's sequence index in `groups`.
        """
        arguments = locals() | {"values": sequences, "weights": None}
        lists = {name: list(x) for name in ARRAY_SPECS if (x := arguments.get(name)) is not None}
        for i in range(min(map(len, lists.values()))):
            sequence = {name: parts[i] for name, parts in lists.items()}
            for name, table in read_tables(sequence, f"sequence {i}").items():
                lists[name][i] = table if hasattr(table, "columns") else table.to_native()
        lengths = [len(sequence) for sequence in lists["values"]]
        if not lengths or 0 in lengths:
            raise ValueError("sequences must have at least one sequence, and one step in each.")
        if weights is not None and np.shape(weights) != (len(lengths),):
            raise ValueError(f"weights must have one number for each of {len(lengths)} sequences.")
        indices = np.repeat(np.arange(len(lengths)), lengths)
        arrays: dict[str, ArrayInput] = {"groups": indices.view(SequenceIndices)}
        if weights is not None:
            arrays["weights"] = np.repeat(np.asarray(weights), lengths)
        for name, parts in lists.items():
            if [len(part) for part in parts] != lengths:
                raise ValueError(f"{name} must be as long as each sequence: {lengths[:9]}.")
            if len({np.shape(part)[1:] for part in parts}) > 1:
                raise ValueError(f"{name} must have the same columns in every sequence.")
            arrays[name] = _concatenate_sequences(parts)
        return cls.from_arrays(arrays)

    @classmethod
    def from_arrays(
        cls, arrays: dict[str, ArrayInput], static_fields: StaticFields | None = None
    ) -> "Data":
        """Make a dataset from its arrays by name. This is the inverse of `arrays`."""
        return cls(**arrays, **(static_fields or {}))

    def arrays(self) -> dict[str, ArrayInput]:
        """Return the arrays that are not None, by name."""
        return {name: array for name in ARRAY_SPECS if (array := getattr(self, name)) is not None}

    @property
    def has_cached_features(self) -> bool:
        """Whether the engine has computed the model's features before the loop."""
        return self._features is not None

    def features(self, compute: Callable[["Data"], FeaturesT]) -> FeaturesT:
        """Return ``compute(self)``, or its cached result if the engine has computed it."""
        return self._features if self.has_cached_features else compute(self)


class FrameLike(Protocol):
    """A pandas, Polars or Arrow data frame, or any other that narwhals supports."""

    @property
    def columns(self) -> object: ...


class SparseLike(Protocol):
    """A SciPy sparse matrix."""

    def tocsr(self) -> object: ...


#: The `data` argument: one dataset or a batch. It is None for a `FixedPoint` that reads no data.
DataLike: TypeAlias = Data | ArrayLike | FrameLike | SparseLike | Sequence["DataLike"] | None

#: The `source` argument of `fit_stream`: one dataset, its chunks, or a function that returns them.
ChunkSource: TypeAlias = DataLike | Iterable[DataLike] | Callable[[], Iterable[DataLike]]


def get_arrays(data: ArrayInput) -> dict[str, ArrayInput]:
    """Return the arrays by name of a `Data`, or of a bare array of values."""
    return data.arrays() if isinstance(data, Data) else {"values": data}


def _concatenate_sequences(parts: list[ArrayInput]) -> ArrayInput:
    """Concatenate arrays, or frames with their columns matched by name."""
    if not hasattr(parts[0], "columns"):
        return (np.ma if any(map(np.ma.isMaskedArray, parts)) else np).concatenate(parts)
    import narwhals as nw

    frames = [nw.from_native(part, eager_only=True) for part in parts]
    if len({frozenset(frame.columns) for frame in frames}) > 1:
        raise ValueError(f"Every sequence must have the columns {frames[0].columns}.")
    frames = [x[:, [x.columns.index(name) for name in frames[0].columns]] for x in frames]
    return nw.concat([x.with_columns(nw.selectors.numeric().cast(nw.Float64)) for x in frames])


def get_observed_noise(data: Data) -> ArrayInput:
    """Return `data.noise` with 0 for missing cells, whose noise may be any number."""
    xp, is_observed = data.values.__array_namespace__(), data.values == data.values
    if data.noise.ndim > data.values.ndim:
        is_observed = is_observed[..., :, None] & is_observed[..., None, :]
    return xp.where(is_observed, data.noise, 0)


def is_valid_weight(weights: NumpyOrJaxArray) -> NumpyOrJaxArray:
    return (weights >= 0) & (weights < np.inf)
