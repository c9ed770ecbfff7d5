"""Attention and delta-net kernels for AMD gfx11 GPUs, with NVIDIA and CPU targets from the same source."""

import pkgutil

# Run from a checkout, this folder shadows the installed one, which holds the extension and the kernels.
__path__ = pkgutil.extend_path(__path__, __name__)

from .attn.api import attention, merge_attention, quantize_q8, sigmoid_gate, sink_rescale
from .cache.api import append_kv, rope
from .delta.api import causal_conv1d, gated_delta_rule, gated_rms_norm, l2_norm
from .dispatch.copying import copy
from .dispatch.errors import AliasError, UnsupportedError
from .dispatch.plan import Plan
from .dispatch.registry import explain
from .dispatch.user_kernels import raw_kernel, register_kernel
from .gradients.api import (
    attention_backward,
    causal_conv1d_backward,
    gated_delta_rule_backward,
    gated_rms_norm_backward,
    l2_norm_backward,
    rope_backward,
)
from .graph.plan import GraphPlan
from .graph.recording import Graph
from .integrations.fla import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from .integrations.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from .integrations.kda import chunk_kda, fused_recurrent_kda
from .integrations.patching import Patch, patch
from .integrations.sdpa import scaled_dot_product_attention
from .integrations.switch import Switch, enable
from .sparse.api import indexer_scores, indices_to_mask, select_keys, top_keys

__version__ = "0.1.0"

__all__ = [
    "AliasError",
    "Graph",
    "GraphPlan",
    "Patch",
    "Plan",
    "Switch",
    "UnsupportedError",
    "append_kv",
    "attention",
    "attention_backward",
    "causal_conv1d",
    "causal_conv1d_backward",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "copy",
    "enable",
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "gated_delta_rule",
    "gated_delta_rule_backward",
    "gated_rms_norm",
    "gated_rms_norm_backward",
    "indexer_scores",
    "indices_to_mask",
    "l2_norm",
    "l2_norm_backward",
    "merge_attention",
    "patch",
    "quantize_q8",
    "raw_kernel",
    "register_kernel",
    "rope",
    "rope_backward",
    "scaled_dot_product_attention",
    "select_keys",
    "sigmoid_gate",
    "sink_rescale",
    "top_keys",
]
