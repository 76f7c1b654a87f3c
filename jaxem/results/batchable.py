"""The base class of results that describe one dataset or a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import Field, fields, replace
from typing import Any, ClassVar, Self, TypeAlias

import jax
import numpy as np

#: A scalar in the result for one dataset, and a (datasets,) array in the result for a batch.
ScalarOrArray: TypeAlias = Any

BatchIndex = int | np.integer | slice | Sequence[int] | np.ndarray


class BatchableResult:
    """A dataclass of results. In a batch its fields have a leading axis, and it can be indexed."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    _shared_fields: ClassVar[tuple[str, ...]] = ()  # the fields that have no axis of datasets

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def batched(self) -> bool:
        """Whether this is the result for a batch of datasets."""
        return bool(self._batch_shape)

    def _get_dataset_fields(self) -> dict[str, Any]:
        names = (field.name for field in fields(self))
        return {name: getattr(self, name) for name in names if name not in self._shared_fields}

    def __len__(self) -> int:
        if not self.batched:
            raise TypeError(f"This {type(self).__name__} is of one dataset, not of a batch.")
        return self._batch_shape[0]

    def __bool__(self) -> bool:
        return self._batch_shape != (0,)

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: BatchIndex) -> Self:
        """Return one dataset's result for an integer, or a batch for a slice, mask or indices."""
        dataset_count = len(self)
        if isinstance(index, tuple) or index is None or np.asarray(index).ndim > 1:
            raise IndexError(f"A batch has one axis, of {dataset_count} datasets.")
        return replace(self, **jax.tree.map(lambda x: x[index], self._get_dataset_fields()))
