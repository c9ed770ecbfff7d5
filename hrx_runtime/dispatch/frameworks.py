"""What a call needs from the caller's array library: memory, the current stream and, for checks, values."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .. import _native
from .operand import HOST, Device, Platform, packed_stride_bytes
from .torch_shortcuts import shortcuts

Array = Any
"""A NumPy, torch or CuPy array, or anything with DLPack."""


class Framework(Protocol):
    def allocator(self, shape: tuple[int, ...], dtype: str, device: Device) -> Callable[[], Array]: ...
    def stream_reader(self, device: Device) -> Callable[[], int]: ...
    def to_numpy(self, array: Array) -> NDArray[Any]: ...


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class NumPy:
    def allocator(self, shape: tuple[int, ...], dtype: str, device: Device) -> Callable[[], Array]:
        return partial(np.empty, shape, numpy_dtype(dtype))

    def stream_reader(self, device: Device) -> Callable[[], int]:
        raise ValueError(f"NumPy has no stream on {device}")

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array) if isinstance(array, list | tuple | np.ndarray) else np.from_dlpack(array)


class Torch:
    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")

    def allocator(self, shape: tuple[int, ...], dtype: str, device: Device) -> Callable[[], Array]:
        torch, element = self._torch, getattr(self._torch, dtype)
        if device == HOST:
            return partial(torch.empty, shape, dtype=element, device="cpu")
        stride_elements, current_gpu = packed_stride_bytes(shape, "uint8"), shortcuts().current_gpu
        empty = partial(shortcuts().empty_on_current_gpu, shape, stride_elements, element)
        if torch.cuda.device_count() == 1:
            return empty

        def allocate() -> Array:
            if current_gpu() == device.ordinal:
                return empty()
            with torch.cuda.device(device.ordinal):
                return empty()

        return allocate

    def stream_reader(self, device: Device) -> Callable[[], int]:
        return partial(shortcuts().current_stream, device.ordinal)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(self._torch.from_dlpack(array).cpu())


class CuPy:
    def __init__(self) -> None:
        self._cupy = importlib.import_module("cupy")

    def allocator(self, shape: tuple[int, ...], dtype: str, device: Device) -> Callable[[], Array]:
        cuda, empty = self._cupy.cuda, partial(self._cupy.ndarray, shape, numpy_dtype(dtype))

        def allocate() -> Array:
            if cuda.runtime.getDevice() == device.ordinal:
                return empty()
            with cuda.Device(device.ordinal):
                return empty()

        return allocate

    def stream_reader(self, device: Device) -> Callable[[], int]:
        current_stream = self._cupy.cuda.get_current_stream
        return lambda: int(current_stream(device.ordinal).ptr)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(self._cupy.from_dlpack(array).get())


def framework_for(name: str, device: Device) -> Framework:
    """The library of that name. For any other, the one that lends it memory and a stream on `device`."""
    if name == "torch":
        return Torch()
    if device == HOST:
        return NumPy()
    if name != "cupy" and "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
        return Torch()
    try:
        return CuPy()
    except ImportError as error:
        extra = device.platform.name.lower()
        raise ImportError(
            f"DLPack arrays on {device} need CuPy for memory; install the [{extra}] extra"
        ) from error


def dlpack_stream(device: Device, stream: int) -> int:
    """DLPack calls CUDA's default stream 1, and ROCm's 0."""
    return 1 if stream == 0 and device.platform == Platform.CUDA else stream


def has_dlpack(value: object) -> bool:
    """An array's class has the method too, and is no array."""
    return hasattr(value, "__dlpack__") and not isinstance(value, type)


def export_capsule(array: Array, lead: Array) -> object:
    """The array's DLPack capsule, its contents ready on the stream of the call that `lead` leads."""
    device_type, ordinal = array.__dlpack_device__()
    stream = None
    if device_type in (Platform.CUDA, Platform.ROCM):
        device = Device(Platform(device_type), ordinal)
        stream = dlpack_stream(
            device, framework_for(_native.framework_name(lead), device).stream_reader(device)()
        )
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # the protocol's way to find a producer from before DLPack 1.0
        return array.__dlpack__(stream=stream)


class HostBFloat16:
    """Exports a NumPy array of bfloat16, which NumPy itself refuses to."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._bits = array.view(np.uint16)

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._bits.__dlpack__(**options)
        _native.relabel_as_bfloat16(capsule)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._bits.__dlpack_device__()


def as_kind_of_lead(result: Array, arguments: tuple[Array, ...]) -> Array:
    """Hands a result to the library of the call's first argument, if that says which it is."""
    lead = arguments[0]
    if not hasattr(lead, "__array_namespace__"):
        return result
    if isinstance(result, np.ndarray) and result.dtype == ml_dtypes.bfloat16:
        result = HostBFloat16(result)
    return lead.__array_namespace__().from_dlpack(result)
