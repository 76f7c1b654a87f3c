"""A description of invalid data, kept in parts until the column names are known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template


@dataclass(frozen=True)
class ValidationIssue:
    """Why one dataset is invalid.

    Attributes:
        message: the cause and the remedy, without a final period. If `row_index` is None,
            ``$column`` in it stands for the first of `column_indices`, and ``$other_columns`` for
            the rest.
        array_name: the array of `Data` whose columns `column_indices` refer to.
        row_index: the first invalid row, if the issue concerns a row.
        column_indices: the columns that the issue concerns.
    """

    message: str
    array_name: str = "values"
    row_index: int | None = None
    column_indices: tuple[int, ...] = ()

    def format(self, column_names: Mapping[str, Sequence[str]]) -> str:
        """Return the message, with a column's name in place of its index where it has a name."""
        names = column_names.get(self.array_name, ())
        # A series that a model reads as one row has one name and many columns.
        has_names = max(self.column_indices, default=0) < len(names)
        labels = [repr(names[j]) if has_names else str(j) for j in self.column_indices]
        if self.row_index is not None:
            location = [f"row {self.row_index}", *(f"column {label}" for label in labels)]
            return f"{', '.join(location)}: {self.message}"
        if not labels:
            return self.message
        template = Template(self.message)
        return template.safe_substitute(column=labels[0], other_columns=", ".join(labels[1:]))
