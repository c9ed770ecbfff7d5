"""vLLM's attention back end: one packed call over the pages, for any mix of prefills and decodes."""

# mypy: allow-subclassing-any

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from ...attn.api import attention
from ...attn.kernels import largest_head
from ...cache.api import append_kv
from ...dispatch.errors import UnsupportedError
from ...dispatch.frameworks import Array
from . import NAME, delta_net

_ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class Backend(AttentionBackend):
    """On a GPU, vLLM checks a model against these answers as it starts, and refuses what they leave out."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type["Layer"]:
        return Layer

    @staticmethod
    def get_builder_cls() -> type["StepBuilder"]:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= largest_head()

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_ENCODERS)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True


@dataclass
class Step:
    """Under vLLM's names, which its own code reads and sets."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Array
    seq_lens: Array
    block_table: Array
    slot_mapping: Array
    causal: bool


class StepBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS  # the kernels read every length and offset on the device

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        step = common_attn_metadata
        return Step(
            step.num_actual_tokens,
            step.max_query_len,
            step.max_seq_len,
            step.query_start_loc,
            step.seq_lens,
            step.block_table_tensor,
            step.slot_mapping,
            step.causal,
        )


class Layer(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Sequence[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Array | None = None,
        **others: Any,
    ) -> None:
        self.vllm_config = get_current_vllm_config()
        if reason := _reason_to_refuse(self.vllm_config.model_config, head_size, kv_cache_dtype, others):
            raise UnsupportedError(f"--attention-backend {NAME} cannot run this model: {reason}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.logits_soft_cap, self.sinks = float(scale), logits_soft_cap or 0.0, sinks
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        reach = -1 if sliding_window is None else sliding_window - 1  # vLLM counts the query's own position
        self.sliding_window = reach, reach

    def process_weights_after_loading(self, act_dtype: Any) -> None:
        """The first moment at which all the layers exist, and before the cache is laid out for them."""
        delta_net.move(self.vllm_config)

    def do_kv_cache_update(self, layer: Any, key: Array, value: Array, kv_cache: Array, slots: Array) -> None:
        if self.attn_type not in _ENCODERS and kv_cache.numel():
            tokens = min(len(key), len(slots))  # either may be padded
            append_kv(
                key[:tokens], value[:tokens], *self._pages(kv_cache), slots[:tokens], **self._scales(layer)
            )

    def forward(
        self,
        layer: Any,
        query: Array,
        key: Array,
        value: Array,
        kv_cache: Array,
        attn_metadata: Step | None,
        output: Array,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Array:
        step = attn_metadata
        if step is None:  # vLLM is measuring memory
            return output.zero_()
        tokens = step.num_actual_tokens
        if self.attn_type in _ENCODERS:
            keys, layout = (key[:tokens], value[:tokens]), {"cu_seqlens_k": step.query_start_loc}
        else:
            keys = self._pages(kv_cache)
            layout = {"block_table": step.block_table, "kv_lens": step.seq_lens, **self._scales(layer)}
        attention(
            query[:tokens],
            *keys,
            cu_seqlens_q=step.query_start_loc,
            scale=self.scale,
            causal=step.causal and self.attn_type == AttentionType.DECODER,
            window_size=self.sliding_window,
            softcap=self.logits_soft_cap,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            out=output[:tokens],
            **layout,
        )
        return output

    def _pages(self, kv_cache: Array) -> tuple[Array, Array]:
        """From `[pages, heads, page_size, keys' and values' channels]`, in whatever order it is stored."""
        if self.kv_cache_dtype.startswith("fp8"):
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
        pages = kv_cache.transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :]

    def _scales(self, layer: Any) -> dict[str, Any]:
        if not self.kv_cache_dtype.startswith("fp8"):
            return {}
        return {"k_scale": layer._k_scale_float, "v_scale": layer._v_scale_float}


def _reason_to_refuse(model: Any, head_size: int, cache_type: str, options: dict[str, Any]) -> str | None:
    """vLLM's CPU platform checks nothing, and no platform asks about the last two."""
    if cache_type not in Backend.supported_kv_cache_dtypes:
        return (
            f"its cache is {cache_type}, and one of {', '.join(Backend.supported_kv_cache_dtypes)} is wanted"
        )
    if not Backend.supports_head_size(head_size):
        return f"its heads have {head_size} channels, and the most is {largest_head()}"
    if model.is_mm_prefix_lm or model.rswa_window is not None:
        return (
            "some of its tokens see past the causal mask or the window; for images, try --language-model-only"
        )
    if model.is_diffusion:
        return "each of its requests chooses whether to be causal"
    if asked := [name for name, value in options.items() if value not in (None, False, -1)]:
        return f"its attention needs {' and '.join(asked)}"
    return None
