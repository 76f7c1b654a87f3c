"""Putting a batch where the current device works on it."""

import jax
import numpy as np

from jaxem.inputs.batch import Batch
from jaxem.inputs.transfers import download, find_device, upload
from jaxem.runtime.device_profile import get_current_device, get_device_profile


def place_batch(batch: Batch) -> Batch:
    """Upload the arrays of `batch` as they are, or download them for a CPU.

    A host batch that is sparse, or larger than the device's resident memory, stays on the host.
    Its tiles are then padded there, and uploaded one at a time.
    """
    profile, arrays = get_device_profile(), batch.arrays.values()
    if profile.shares_host_memory:
        return batch.map_arrays(download) if find_device(batch.arrays) else batch
    if not all(isinstance(array, np.ndarray | jax.Array) for array in arrays):
        return batch.map_arrays(download)
    host_bytes = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
    if host_bytes > profile.kernel_config.resident_bytes:
        return batch

    def upload_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return upload(jax.tree.map(_to_device_dtype, arrays), get_current_device())

    return batch.map_arrays(upload_arrays)


def _to_device_dtype(array: np.ndarray) -> np.ndarray:
    """A device has no extended precision, and only the native byte order."""
    is_supported = array.dtype.isnative and array.dtype.itemsize <= 8
    return array if is_supported else array.astype(float)
