"""Type aliases that the whole package uses."""

from typing import Any, TypeAlias

import jax
import numpy as np

#: A nested container of arrays whose structure a model, accelerator or stopping rule chooses.
PyTree: TypeAlias = Any

#: A field of `Data`, or user input whose type is being determined: an array of NumPy, JAX or Dask,
#: nested lists, a data frame or a sparse matrix.
ArrayInput: TypeAlias = Any

#: An array in code that runs both on the host and under `jax.jit`.
NumpyOrJaxArray: TypeAlias = np.ndarray | jax.Array

#: One rule of a model's support: a mask of the invalid cells or rows, and the error message.
ValidationRule: TypeAlias = tuple[NumpyOrJaxArray, str]
