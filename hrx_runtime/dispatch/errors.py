"""The two refusals that are the library's own."""

from .._native import AliasError

__all__ = ["AliasError", "UnsupportedError"]


class UnsupportedError(ValueError):
    """A valid request that no kernel takes. The message lists each kernel's reason."""

    __module__ = "hrx_runtime"
