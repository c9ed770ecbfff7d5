"""`hrx.patch` and its report. The work is in `transformers/`, which is imported on first use."""

from collections import Counter
from collections.abc import Mapping
from typing import Any


class Patch:
    """What `patch` did. It prints as a summary.

    A layer whose attention or `forward` has since been set to another counts as left.
    """

    def __init__(self, model: Any, moved: Mapping[str, str], left: Mapping[str, str]) -> None:
        self.model, self._moved, self._left = model, moved, left

    @property
    def moved(self) -> Mapping[str, str]:
        """From a module's name in the model to what now runs on the kernels."""
        left = self.left
        return {name: what for name, what in self._moved.items() if name not in left}

    @property
    def left(self) -> Mapping[str, str]:
        """From a module's name to why it runs stock code."""
        from .transformers.layers import departed

        return {**self._left, **departed(self.model)}

    def undo(self) -> None:
        """Returns the model to what it was before it was first patched."""
        from .transformers.layers import restore

        restore(self.model)

    def __repr__(self) -> str:
        lines = [f"hrx.patch of {type(self.model).__name__}"]
        for verb, modules in (("moved", self.moved), ("left", self.left)):
            lines += [f"  {verb} {count} x {what}" for what, count in Counter(modules.values()).items()]
        return "\n".join(lines)


def patch(model: Any) -> Patch:
    """Moves a transformers model's attention and delta-net layers onto the kernels, in place.

    No other model is affected, and patching again changes nothing. docs/transformers.md has the reference.

    Raises:
        UnsupportedError: No layer can be moved. The model is unchanged.
    """
    from .transformers.layers import move

    return Patch(model, *move(model))
