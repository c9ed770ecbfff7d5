"""What `import flash_attn` finds under `hrx run`, where FlashAttention is not installed."""

from .flash_attn_interface import *  # noqa: F403

__version__ = "2.8.3+hrx"
