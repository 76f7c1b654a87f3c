"""The only module that queries devices and the operating system."""

import os
import sys
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Device
from jax._src.xla_bridge import backends_are_initialized  # no public function tells this

from jaxem.core.kernel_config import DEFAULT_KERNEL_CONFIG, KernelConfig
from jaxem.inputs.transfers import download, upload

#: The value of the `devices` option.
DevicesOption: TypeAlias = Literal["all"] | Device | Sequence[Device] | np.ndarray | None

_FUSED_ARCHITECTURES = ("9", "10")  # the compute capabilities of Hopper and data-center Blackwell
_FUSED_JAX_VERSIONS = (0, 11, 2), (0, 13)  # the API of Mosaic GPU changes between releases


class DeviceProfile(NamedTuple):
    """How much work to give a device at once.

    Attributes:
        kernel_config: the limits inside a compiled program.
        call_elements: the size of the largest intermediate array, over all datasets of one call.
        shares_host_memory: whether the device works in the host's own memory.
        has_fused_kernels: whether Mosaic GPU supports the device, in this version of JAX.
    """

    kernel_config: KernelConfig
    call_elements: int
    shares_host_memory: bool
    has_fused_kernels: bool = False


CPU_PROFILE = DeviceProfile(DEFAULT_KERNEL_CONFIG, call_elements=2**20, shares_host_memory=True)


_is_forked_after_initialization = False


def _record_fork() -> None:
    global _is_forked_after_initialization
    _is_forked_after_initialization = backends_are_initialized()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_record_fork)


def get_current_device() -> Device:
    """Return the device on which JAX would put a new array."""
    if _is_forked_after_initialization:
        raise RuntimeError(
            "This process was forked after JAX was initialized, so JAX would deadlock. Start it "
            'with multiprocessing.get_context("spawn").'
        )
    default = jax.default_device.value  # None, a platform's name, or a device
    return jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default


def get_device_profile(device: Device | None = None) -> DeviceProfile:
    return _query_device(device or get_current_device()) or CPU_PROFILE


@cache
def _query_device(device: Device) -> DeviceProfile | None:
    """Return the profile of a device that has its own memory."""
    if device.platform not in ("cpu", "gpu") and not _supports_float64(device):
        raise RuntimeError(
            f"{device} has no float64, in which every fit finishes. Set JAX_PLATFORMS=cpu, or use "
            'jax.default_device("cpu").'
        )
    if (memory_bytes := (device.memory_stats() or {}).get("bytes_limit")) is None:
        return None
    architecture = getattr(device, "compute_capability", "").partition(".")[0]
    is_tested = _FUSED_JAX_VERSIONS[0] <= jax.__version_info__ < _FUSED_JAX_VERSIONS[1]
    has_fused_kernels = architecture in _FUSED_ARCHITECTURES and is_tested
    return make_gpu_profile(memory_bytes, has_fused_kernels)


def _supports_float64(device: Device) -> bool:
    value = np.array(1 + 2.0**-40)
    try:
        with jax.enable_x64(True):
            return bool(download(upload(value, device) * 1) == value)
    except (jax.errors.JaxRuntimeError, TypeError, ValueError):
        return False


def make_gpu_profile(memory_bytes: int, has_fused_kernels: bool) -> DeviceProfile:
    elements = memory_bytes // (8 * 16)  # leaves capacity for 16 such arrays in float64
    config = KernelConfig(
        block_elements=elements,
        group_elements=elements,
        max_block_rows=elements,
        resident_bytes=memory_bytes // 8,
        scan_step_overhead=2**16,
        scan_unroll=8,
    )
    return DeviceProfile(config, elements, False, has_fused_kernels)


def get_kernel_config(device: Device | None = None) -> KernelConfig:
    """Return the size limits that suit a device, for ``Data(..., kernel_config=...)``.

    Only `jaxem.core` needs this. Its default limits suit a CPU.

    Args:
        device: one of ``jax.devices()``. By default, JAX's current device.
    """
    return get_device_profile(device).kernel_config


def count_cores() -> int:
    """Return JAXEM_NUM_THREADS, or else the cores that the affinity and the CPU quota allow."""
    if (text := os.environ.get("JAXEM_NUM_THREADS")) is None:
        return _count_available_cores()
    if not text.isdecimal() or not int(text):
        raise ValueError(f"JAXEM_NUM_THREADS must be a positive integer, not {text!r}.")
    return int(text)


@cache
def _count_available_cores() -> int:
    from joblib import cpu_count  # which is slow to import

    return cpu_count()


def is_cpu_current() -> bool:
    return get_current_device().platform == "cpu"


def count_workers() -> int:
    """Return how many calls can run at once. XLA does not spread small operations over cores."""
    return count_cores() if is_cpu_current() and get_device_profile().shares_host_memory else 1


def resolve_devices(option: DevicesOption) -> list[Device]:
    """Return the devices of every process that the `devices` option names."""
    if option is None:
        return [get_current_device()]
    selection = option.ravel().tolist() if isinstance(option, np.ndarray) else option
    selection = jax.devices() if selection == "all" else selection
    devices: list[Device] = list(selection) if isinstance(selection, list | tuple) else [selection]
    if not devices or not all(isinstance(device, Device) for device in devices):
        raise TypeError(f'devices must be "all", or some of jax.devices(), not {option!r}.')
    if len(set(devices)) < len(devices) or len({device.platform for device in devices}) > 1:
        raise ValueError(f"devices must be distinct and of one platform, not {devices}.")
    return devices


def select_local_devices(devices: Sequence[Device]) -> list[Device]:
    local = [device for device in devices if device.process_index == jax.process_index()]
    if not local:
        raise ValueError("devices has no device of this process. Pass jax.devices().")
    return local
