"""What the benchmark does differently from one card to another."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch.nn.attention import SDPBackend

from ..dispatch.registry import OPERATIONS

RADEON_GIB = 14.0
"""Leaves a 16 GB card room for the runtime and a desktop, and Strix Halo's shared memory to its owner."""


def is_radeon() -> bool:
    return torch.version.hip is not None


def has_targets() -> bool:
    """They were set for one card and its peers, and say nothing of another."""
    return "H100" in torch.cuda.get_device_name()


def sdpa_backends(dtype: str = "bfloat16") -> dict[str, SDPBackend]:
    """By the names of the kernels behind them."""
    if not is_radeon() and dtype == "float32":
        return {"SDPA efficient": SDPBackend.EFFICIENT_ATTENTION}
    if not is_radeon():
        return {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FA2": SDPBackend.FLASH_ATTENTION}
    library = "CK" if torch.backends.cuda.preferred_rocm_fa_library().name == "Ck" else "AOTriton"
    return {
        f"SDPA flash ({library})": SDPBackend.FLASH_ATTENTION,
        f"SDPA efficient ({library})": SDPBackend.EFFICIENT_ATTENTION,
        "SDPA math": SDPBackend.MATH,
    }


def has_own_kernels() -> bool:
    """Whether the library has kernels for this card alone, beside those that all cards share."""
    return not is_radeon() and torch.cuda.get_device_capability() == (9, 0)


@contextmanager
def shared_kernels_only() -> Iterator[None]:
    def forget_plans() -> None:
        for operation in OPERATIONS.values():
            operation.dispatcher.forget_plans()

    with mock.patch.dict(os.environ, HRX_DISABLE=f"{os.environ.get('HRX_DISABLE', '')} *hopper*"):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


@contextmanager
def prepared(memory_gib: float | None) -> Iterator[int]:
    """Gives the bytes that torch may allocate meanwhile."""
    if not torch.cuda.is_available():
        raise ValueError(
            "the benchmark needs a GPU and a ROCm or CUDA build of torch; torch sees no GPU here, and "
            "`hrx info` may say why"
        )
    if is_radeon():
        # Without it, torch has only its math back end for most Radeons, and would be too easy to beat.
        os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
        memory_gib = memory_gib or RADEON_GIB
    total_bytes = torch.cuda.mem_get_info()[1]
    share = min(memory_gib * 2**30 / total_bytes, 1.0) if memory_gib else 1.0
    torch.cuda.set_per_process_memory_fraction(share)
    try:
        with torch.no_grad():
            yield int(share * total_bytes)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
