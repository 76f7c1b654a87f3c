"""Running a test on a GPU if there is one, and otherwise on a CPU that simulates one."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import jax
import pytest
from jax.experimental import pallas as pl

import jaxem
from jaxem.fusion import kernel
from jaxem.inputs import transfers
from jaxem.runtime import device_profile

GPU_CONFIG = jaxem.KernelConfig(*[2**24] * 3, resident_bytes=2**30, scan_step_overhead=2**16)


def has_gpu():
    return jax.default_backend() == "gpu"


requires_gpu = pytest.mark.skipif(not has_gpu(), reason="JAX finds no GPU")


def launch_in_interpreter(body, outputs, block_count):
    def run_block(*references):
        body(pl.program_id(0), *references)

    return pl.pallas_call(run_block, out_shape=outputs, grid=(block_count,), interpret=True)


def use_cpu():
    return jax.default_device(jax.devices("cpu")[0])


@contextmanager
def use_gpu():
    """A simulated GPU treats every JAX array as a device's, and interprets the fused kernels."""
    with ExitStack() as stack:
        if not has_gpu():
            profile = device_profile.DeviceProfile(GPU_CONFIG, 2**24, False, has_fused_kernels=True)
            stack.enter_context(patch.object(device_profile, "CPU_PROFILE", profile))
            stack.enter_context(patch.object(transfers, "HOST_PLATFORM", None))
            stack.enter_context(patch.object(kernel, "launch_blocks", launch_in_interpreter))
        yield


@contextmanager
def record_transfers():
    """Yield a list of the (direction, bytes) of every transfer, and forbid implicit transfers.

    On a CPU, JAX's guard detects only uploads.
    """
    events = []

    def record_upload(arrays, device):
        events.append(("upload", sum(getattr(array, "nbytes", 8) for array in arrays)))
        return jax.device_put(arrays, device)

    def record_download(arrays):
        events.append(("download", sum(array.nbytes for array in arrays)))
        return jax.device_get(arrays)

    recording_jax = SimpleNamespace(
        tree=jax.tree, core=jax.core, device_put=record_upload, device_get=record_download
    )
    with patch.object(transfers, "jax", recording_jax):
        jax.config.update("jax_transfer_guard", "disallow")  # for every thread
        try:
            yield events
        finally:
            jax.config.update("jax_transfer_guard", "allow")
