"""The per-row arrays of a dataset. Other modules read their properties from `ARRAY_SPECS`."""

from dataclasses import dataclass
from enum import Enum, auto


class RowShape(Enum):
    """The shape of the entry that an array has for one row, with d columns of values."""

    SCALAR = auto()  # ()
    COLUMNS = auto()  # any number of columns of its own
    CELLS = auto()  # (1,) or (d,)
    CELLS_OR_MATRIX = auto()  # (1,), (d,) or (d, d)


@dataclass(frozen=True)
class ArraySpec:
    """The properties of one array of `Data`.

    Attributes:
        row_shape: the shape of its entry for one row.
        is_design: whether it is a design matrix, whose entries may be any finite number.
        holds_labels: whether its entries are labels of any type, which the engine numbers.
        is_sample_argument: whether `jaxem.sample` takes it as a keyword.
        is_outcome: whether it is observed together with the values, so that no model can draw it.
        is_optional_in_new_data: whether a frame passed to `predict` may lack its column.
        fill_value: replaces an unusable entry of a missing value when values are drawn.
    """

    row_shape: RowShape = RowShape.SCALAR
    is_design: bool = False
    holds_labels: bool = False
    is_sample_argument: bool = False
    is_outcome: bool = False
    is_optional_in_new_data: bool = False
    fill_value: float | None = None

    @property
    def has_own_columns(self) -> bool:
        return self.row_shape is RowShape.COLUMNS

    @property
    def follows_value_columns(self) -> bool:
        return self.row_shape in (RowShape.CELLS, RowShape.CELLS_OR_MATRIX)

    def get_row_shapes(self, column_count: int, own_column_count: int) -> list[tuple[int, ...]]:
        """Return the valid shapes of one row's entry, beside `column_count` columns of values."""
        cell_shapes: list[tuple[int, ...]] = [(1,), (column_count,)]
        shapes: dict[RowShape, list[tuple[int, ...]]] = {
            RowShape.SCALAR: [()],
            RowShape.COLUMNS: [(own_column_count,)],
            RowShape.CELLS: cell_shapes,
            RowShape.CELLS_OR_MATRIX: [*cell_shapes, (column_count, column_count)],
        }
        return shapes[self.row_shape]


_DESIGN = ArraySpec(RowShape.COLUMNS, is_design=True, is_sample_argument=True)
_COUNT_SCALE = ArraySpec(RowShape.CELLS, is_sample_argument=True, fill_value=1.0)

# The checksum of a checkpoint's data depends on this order.
ARRAY_SPECS = {
    "values": ArraySpec(RowShape.COLUMNS),
    "weights": ArraySpec(is_optional_in_new_data=True),
    "covariates": _DESIGN,
    "censored": ArraySpec(is_outcome=True),
    "exposure": _COUNT_SCALE,
    "trials": _COUNT_SCALE,
    "noise": ArraySpec(RowShape.CELLS_OR_MATRIX),
    "labels": ArraySpec(is_outcome=True, is_optional_in_new_data=True),
    "groups": ArraySpec(holds_labels=True, is_sample_argument=True),
    "random": _DESIGN,
}
