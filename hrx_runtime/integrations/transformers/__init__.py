"""Importing this registers `attn_implementation="hrx"` with transformers."""

import transformers

from .attention import attention_forward, layer_options
from .cache import Cache
from .masks import make_mask
from .name import NAME

__all__ = ["Cache", "layer_options"]

transformers.AttentionInterface.register(NAME, attention_forward)
transformers.AttentionMaskInterface.register(NAME, make_mask)
