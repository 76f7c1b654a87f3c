"""The column names that came with data frames."""

from dataclasses import dataclass, field

import numpy as np

from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.core.spec import resolve_model

ColumnName = str | int


@dataclass(frozen=True)
class ColumnMetadata:
    """The names in the frames that a fit was given. It is empty for arrays.

    Attributes:
        columns: for each array of `Data`, the names of its columns.
        backend: the name of the library that the frames came from.
        by: the key columns by which `fit_groups` split one frame into datasets.
        roles: for each array of `Data`, the column or columns from which `fit_groups` took it.
    """

    columns: dict[str, list[str]] = field(default_factory=dict)
    backend: str | None = None
    by: list[ColumnName] = field(default_factory=list)
    roles: dict[str, ColumnName | list[ColumnName]] = field(default_factory=dict)

    def get_entry_names(self, model: Model, layout: Layout) -> list[str]:
        """Return the name of each flat parameter, such as ``means[0, waiting]``."""
        names = []
        for (name, spec), shape in zip(
            resolve_model(model).fields.items(), layout.shapes, strict=True
        ):
            axis_arrays = ((None,) * len(shape) + spec.column_axes)[len(spec.column_axes) :]
            axis_labels = list(map(self._get_axis_labels, axis_arrays, shape))
            for index in np.ndindex(shape):
                labels = ", ".join(x[i] for x, i in zip(axis_labels, index, strict=True))
                names.append(f"{name}[{labels}]" if index else name)
        return names

    def _get_axis_labels(self, array_name: str | None, size: int) -> list[str]:
        if array_name not in self.columns:
            return [str(i) for i in range(size)]
        return ["intercept", *self.columns[array_name]][-size:]
