"""As much of CuPy for ROCm as the library uses, with host memory for the device's."""

import ctypes
from types import SimpleNamespace

import numpy as np

__version__ = "14"
current = SimpleNamespace(device=0, stream=0)


class ndarray:
    def __init__(self, shape, dtype, memptr=None, strides=None):
        if np.dtype(dtype).name.startswith("float8"):
            raise ValueError(f"Unsupported dtype {dtype}")
        self._on(np.ndarray(shape, dtype, memptr and memptr.memory, strides=strides), current.device)

    def _on(self, memory, device):
        self.shape, self.dtype, self.strides = memory.shape, memory.dtype, memory.strides
        self.data = SimpleNamespace(ptr=memory.ctypes.data, device_id=device, memory=memory)
        return self

    def __getitem__(self, index):
        return object.__new__(ndarray)._on(self.data.memory[index], self.data.device_id)

    def __setitem__(self, index, value):
        self.data.memory[index] = value

    def get(self):
        return self.data.memory.copy()


def from_dlpack(array):
    return array


def asarray(array):
    return object.__new__(ndarray)._on(array.copy(), current.device)


class Stream:
    def __init__(self, non_blocking):
        self.ptr = id(self)

    def __enter__(self):
        self.previous, current.stream = current.stream, self.ptr

    def __exit__(self, *_):
        current.stream = self.previous


cuda = SimpleNamespace(
    Stream=Stream,
    UnownedMemory=lambda address, size, owner, device: (ctypes.c_char * size).from_address(address),
    MemoryPointer=lambda memory, offset: SimpleNamespace(memory=np.frombuffer(memory, np.uint8)[offset:]),
    get_current_stream=lambda device: SimpleNamespace(ptr=current.stream),
    runtime=SimpleNamespace(
        is_hip=True,
        runtimeGetVersion=lambda: 7,
        getDevice=lambda: current.device,
        getDeviceProperties=lambda device: {"name": b"a test double"},
        deviceSynchronize=lambda: None,
    ),
)
