"""The array library that holds a self-test's data.

Only whole buffers are moved, so none of the library's own kernels runs and none can be at fault.
"""

import importlib
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..dispatch.frameworks import Array, numpy_dtype
from ..dispatch.operand import HOST, Device, Platform


class MissingTypeError(Exception):
    """The library cannot hold arrays of a type."""


class Library(Hashable, Protocol):
    name: str
    version: str
    """With that of its GPU runtime."""
    device: Device
    device_name: str

    def put(self, array: NDArray[Any]) -> Array: ...
    def get(self, array: Array) -> NDArray[Any]: ...
    def synchronize(self) -> None: ...
    def new_stream(self) -> Callable[[], AbstractContextManager[Any]]:
        """What makes the stream current. It does not wait for the default one."""


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.ravel().view(np.uint8)


class NumPy:
    name, version = "numpy", np.__version__
    device, device_name = HOST, "the CPU wave simulator"

    def put(self, array: NDArray[Any]) -> Array:
        return array.copy()

    def get(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def synchronize(self) -> None:
        pass

    def new_stream(self) -> Callable[[], AbstractContextManager[Any]]:
        return nullcontext


class Torch:
    name = "torch"

    def __init__(self) -> None:
        self._torch = torch = importlib.import_module("torch")
        if not torch.cuda.is_available():
            raise RuntimeError("it sees none" if torch.version.hip or torch.version.cuda else "a CPU build")
        self.version = f"{torch.__version__}, runtime {torch.version.hip or torch.version.cuda}"
        self.device = Device(Platform.ROCM if torch.version.hip else Platform.CUDA, 0)
        self.device_name = torch.cuda.get_device_name(0)

    def put(self, array: NDArray[Any]) -> Array:
        on_device = self._torch.from_numpy(as_bytes(array)).cuda()
        return on_device.view(getattr(self._torch, array.dtype.name)).view(array.shape)

    def get(self, array: Array) -> NDArray[Any]:
        host_bytes = np.asarray(array.cpu().flatten().view(self._torch.uint8))
        return host_bytes.view(numpy_dtype(str(array.dtype).removeprefix("torch."))).reshape(array.shape)

    def synchronize(self) -> None:
        self._torch.cuda.synchronize()

    def new_stream(self) -> Callable[[], AbstractContextManager[Any]]:
        return partial(self._torch.cuda.stream, self._torch.cuda.Stream())


class CuPy:
    name = "cupy"

    def __init__(self) -> None:
        self._cupy = importlib.import_module("cupy")
        runtime = self._cupy.cuda.runtime
        self.version = f"{self._cupy.__version__}, runtime {runtime.runtimeGetVersion()}"
        self.device = Device(Platform.ROCM if runtime.is_hip else Platform.CUDA, 0)
        self.device_name = runtime.getDeviceProperties(0)["name"].decode()

    def put(self, array: NDArray[Any]) -> Array:
        memory = self._cupy.asarray(as_bytes(array)).data
        try:
            return self._cupy.ndarray(array.shape, array.dtype, memory)
        except (TypeError, ValueError):
            raise MissingTypeError(f"CuPy has no {array.dtype}; torch does") from None

    def get(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.get())

    def synchronize(self) -> None:
        self._cupy.cuda.runtime.deviceSynchronize()

    def new_stream(self) -> Callable[[], AbstractContextManager[Any]]:
        stream = self._cupy.cuda.Stream(non_blocking=True)
        return lambda: stream


LIBRARIES: dict[str, type[Library]] = {"torch": Torch, "cupy": CuPy, "numpy": NumPy}


@cache
def find_library(wanted: str | None) -> tuple[Library, dict[str, str]]:
    """`wanted`, or else the first library that works, and why each one before it has no GPU."""
    reasons: dict[str, str] = {}
    for name in [wanted] if wanted else LIBRARIES:
        try:
            return LIBRARIES[name](), reasons
        except (ImportError, OSError, RuntimeError) as error:
            reasons[name] = " ".join(str(error).split())
    raise ValueError(f"{wanted} has no GPU ({reasons[name]}); `hrx info` may say why")
