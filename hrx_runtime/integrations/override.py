"""Importing this puts a function in the place of torch's SDPA, in torch's dispatcher.

It stays there for good, and passes calls on while no switch is on: removing it would free it under any thread
that is waiting for the GIL to call it.
"""

import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from ..attn.kernels import largest_head
from ..dispatch import targets
from ..dispatch.errors import UnsupportedError
from ..dispatch.frameworks import Array
from ..dispatch.operand import Device, Platform
from . import sdpa, switched_training
from .switch import count

if not hasattr(torch.library, "get_kernel"):
    raise UnsupportedError(f"hrx.enable needs torch 2.9 or later, and this is {torch.__version__}")

_TORCHS = torch.ops.aten.scaled_dot_product_attention.default
_Key = torch.DispatchKey
_KEYS = {"cpu": (_Key.CPU, _Key.AutogradCPU), "cuda": (_Key.CUDA, _Key.AutogradCUDA)}
_WATCHING_KEYS = (_Key.Python, _Key.PythonTLSSnapshot, _Key.PythonDispatcher)
_LARGEST_HEAD = largest_head()
_ELEMENT_TYPES = frozenset([torch.float16, torch.bfloat16, torch.float32])
_PLAIN_CLASSES = frozenset([torch.Tensor, torch.nn.Parameter])
_TRACING_CLASSES = frozenset(["FakeTensor", "FunctionalTensor"])
_CACHE_TAG = re.compile(r"<hrx[^>]*>")

_taken_types: frozenset[str] = frozenset()
_compiled_without = set(_KEYS) if "torch._dynamo" in sys.modules else set()
"""The device types for which compiled code may have torch's kernels built in."""
_compiled_for_training: set[str] = set()
"""Those for which it may have ours built in, with their backward."""


def take(device_types: frozenset[str]) -> None:
    """From now on, calls on these go to the kernels, compiled ones too."""
    global _taken_types
    _taken_types = device_types
    # The compiler's caches on disk know a graph by its calls to SDPA, whoever serves them.
    tag = f"<hrx {' '.join(sorted(device_types))}>" if device_types else ""
    torch.compiler.config.cache_key_tag = _CACHE_TAG.sub("", torch.compiler.config.cache_key_tag) + tag
    if _compiled_without & device_types or _compiled_for_training - device_types:
        _compiled_without.clear()
        _compiled_for_training.clear()
        torch.compiler.reset()


def _override(device_type: str, stock: Callable[..., Array]) -> Callable[..., Array]:
    """A call that is left pays for every line that it passes, so the likeliest reasons come first."""

    def attend(keys: Any, *args: Any, **options: Any) -> Array:
        if device_type not in _taken_types:
            if type(args[0]).__name__ in _TRACING_CLASSES:  # torch 2.9's is_compiling() is False here
                _compiled_without.add(device_type)
            reason: str | None = "the tensors are on the CPU"
        elif (reason := _reason_to_leave(keys, *args)) is None:
            mask, is_causal = (args[3] if len(args) > 3 else None), len(args) > 5 and args[5]
            call: Any = *args[:3], mask, is_causal, options.get("scale"), options.get("enable_gqa", False)
            if not _needs_gradient(*call[:4]):
                ours: Any = torch.ops.hrx.switched_sdpa.default if keys.has(_Key.Python) else _attend
                return ours(*call)
            if type(args[0]).__name__ in _TRACING_CLASSES:
                _compiled_for_training.add(device_type)
            try:
                out = switched_training.attend(_empty_result, *call)
            except (ValueError, TypeError) as error:
                reason = _reason_in(error)
            else:
                _count_once(args[0], None)
                return out
        _count_once(args[0], reason)
        return stock(keys, *args, **options)

    return attend


def _count_once(query: Array, reason: str | None) -> None:
    if type(query).__name__ != "FunctionalTensor":  # the compiler's later passes over the same call
        count(reason)


def _needs_gradient(query: Array, key: Array, value: Array, mask: Array | None) -> bool:
    needed = query.requires_grad or key.requires_grad or value.requires_grad
    return bool((needed or (mask is not None and mask.requires_grad)) and torch.is_grad_enabled())


def _reason_in(error: Exception) -> str:
    return re.sub(r"\d+", "N", str(error).partition("\n")[0])  # one reason, whatever the lengths


def _reason_to_leave(
    keys: Any,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
) -> str | None:
    if dropout_p:
        return "dropout is asked for"
    dtype = query.dtype
    if dtype not in _ELEMENT_TYPES:
        return f"the tensors are {dtype}"
    if query.ndim < 2 or value.ndim < 2 or not (query.numel() and value.numel()):
        return "a tensor is empty"
    if query.shape[-1] > _LARGEST_HEAD or value.shape[-1] > _LARGEST_HEAD:
        return f"a head has more than {_LARGEST_HEAD} channels"
    if key.dtype != dtype or value.dtype != dtype:
        return "query, key and value differ in type"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
        return "the mask is neither Boolean, float32 nor of the query's type"
    if mask is not None and is_causal:
        return "a mask comes with is_causal, on which torch's own kernels disagree"
    if _needs_gradient(query, key, value, mask) and (
        why := switched_training.reason_to_leave(query, value, mask)
    ):
        return why
    if query.is_cuda and (fault := _fault_of_gpu(query.get_device())):
        return fault
    return _reason_of_torchs_own(keys, (query, key, value) if mask is None else (query, key, value, mask))


def _reason_of_torchs_own(keys: Any, tensors: tuple[Array, ...]) -> str | None:
    """The tensors are more than their elements."""
    for x in tensors:
        if type(x) not in _PLAIN_CLASSES and type(x).__name__ not in _TRACING_CLASSES:
            return f"a tensor is a {type(x).__name__}"
        if unpack_dual(x).tangent is not None:
            return "a forward derivative is needed"
    if not _is_plain(keys.raw_repr()):
        return "the tensors are sparse, or inside a torch.func transform"
    if torch.compiler.is_exporting():
        return "the program is being exported"
    return None


@cache
def _is_plain(key_bits: int) -> bool:
    keys = torch.DispatchKeySet.from_raw_repr(key_bits)
    for known in (*_KEYS["cpu"], *_KEYS["cuda"], *_WATCHING_KEYS):
        keys = keys.remove(known)
    return bool(keys.highestPriorityTypeId() == _Key.Undefined)


@cache
def _fault_of_gpu(ordinal: int) -> str | None:
    device = Device(Platform.ROCM if torch.version.hip else Platform.CUDA, ordinal)
    try:
        targets.load_kernel(device, "copy")
    except (RuntimeError, UnsupportedError) as error:
        return str(error)
    return None


def _empty_result(query: Array, key: Array, value: Array, *options: Any) -> Array:
    """Laid out as the query is. torch's flash kernels do that, and callers' `view`s count on it."""
    outer = query.shape[:-2]
    if not outer == key.shape[:-2] == value.shape[:-2]:
        others = [x.shape[:-2] for x in (key, value)]
        if query.ndim > 2 and query.shape[-3] > 1:  # theirs may be fewer heads
            others = [(*shape[:-1], 1) for shape in others]
        outer = torch.broadcast_shapes(outer, *others)
    shape = (*outer, query.shape[-2], value.shape[-1])
    if len(shape) == query.ndim == 4 and query.stride(1) < query.stride(2):
        return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=query.dtype, device=query.device)
    return query.new_empty(shape)


def _attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Array:
    """Compiled code calls this too, also after the switch is off."""
    out = _empty_result(query, key, value)
    device_type = "cuda" if query.is_cuda else "cpu"
    reason = "the tensors are on the CPU"
    if device_type in _taken_types:
        try:
            sdpa.attend(query, key, value, mask, is_causal, False, scale, enable_gqa, out)
        except (ValueError, TypeError) as error:
            reason = _reason_in(error)
        else:
            count(None)
            return out
    count(reason)
    stock = _TORCHS.decompose(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
    return out.copy_(stock)


# What a tracer or a dispatch mode sees, since it cannot see a kernel's launch.
_OPS = torch.library.Library("hrx", "FRAGMENT")
_OPS.define(
    "switched_sdpa(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, "
    "bool enable_gqa) -> Tensor"
)
_OPS.impl("switched_sdpa", _attend, "CompositeExplicitAutograd")
torch.library.register_fake("hrx::switched_sdpa", _empty_result, lib=_OPS)

_ATEN = torch.library.Library("aten", "IMPL")


def _install() -> None:
    """torch serves all four keys with one function, and the autograd ones only while the others have none."""
    stock = {key: torch.library.get_kernel(_TORCHS, key) for keys in _KEYS.values() for key in keys}
    for device_type, keys in _KEYS.items():
        for key in reversed(keys):
            _ATEN.impl(_TORCHS, _override(device_type, stock[key].call_boxed), key.name, with_keyset=True)
    # The compiler remembers who served the op before. Nothing public makes it forget.
    getattr(_TORCHS, "_dispatch_cache", {}).clear()


_install()
