"""A vLLM plug-in, chosen with `--attention-backend HRX`. docs/vllm.md has the reference.

Every vLLM process loads this module, so it only registers names. The rest is imported once it is chosen.
"""

from typing import Any

NAME = "HRX"


def register() -> Any:
    """Returns the member of vLLM's enumeration of back ends."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__ and hasattr(AttentionBackendEnum, "register"):
        register_backend(NAME, f"{__name__}.attention.Backend")
        # A spawned process unpickles its configuration before it loads any plug-in.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (register, ())
        if not AttentionBackendEnum.CPU_ATTN.is_overridden():
            register_backend(AttentionBackendEnum.CPU_ATTN, f"{__name__}.ChosenOnTheCpu")
    return AttentionBackendEnum.__members__.get(NAME)


def __getattr__(name: str) -> Any:
    """vLLM's CPU platform ignores the flag and always asks for its own back end, so the flag is read here."""
    if name != "ChosenOnTheCpu":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.config import get_current_vllm_config_or_none
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    config = get_current_vllm_config_or_none()
    backend = None if config is None else config.attention_config.backend
    if backend is None or backend.name != NAME:
        backend = AttentionBackendEnum.CPU_ATTN
    return resolve_obj_by_qualname(backend.value)
