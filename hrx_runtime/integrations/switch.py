"""`hrx.enable` and its report. The work is in `override.py`, which is imported on first use."""

import threading
from collections import Counter
from collections.abc import Mapping
from typing import Self

_LOCK = threading.Lock()

active: tuple["Switch", ...] = ()
"""Replaced whole, so that other threads can read it without the lock."""


class Switch:
    """What `enable` did. It prints as a report, and undoes itself at the end of a `with` block."""

    def __init__(self, simulator: bool) -> None:
        self.simulator = simulator
        self.taken = 0
        """The calls that ran on the kernels."""
        self.left: Counter[str] = Counter()
        """The calls that went to torch, by reason."""

    def undo(self) -> None:
        """Gives the calls back to torch, unless another switch is still on. The counts stay."""
        _turn(self, on=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        with _LOCK:
            return report(self.taken, self.left)


def enable(simulator: bool = False) -> Switch:
    """Puts torch's `scaled_dot_product_attention` on the kernels, for the whole process.

    A call that they do not take is left to torch, never refused. docs/programs.md has the reference.

    Args:
        simulator: Also takes CPU tensors, which run on the simulator: right, but very slow.
    """
    if not isinstance(simulator, bool):
        raise TypeError(f"simulator is {simulator!r}; True or False is wanted")
    switch = Switch(simulator)
    _turn(switch, on=True)
    return switch


def count(reason: str | None) -> None:
    """One call: taken, or left for that reason."""
    with _LOCK:
        for switch in active:
            if reason is None:
                switch.taken += 1
            else:
                switch.left[reason] += 1


def report(taken: int, left: Mapping[str, int]) -> str:
    lines = [f"hrx: {taken} attention calls ran on the kernels, and {sum(left.values())} were left to torch"]
    lines += [f"  {calls} x {reason}" for reason, calls in Counter(left).most_common()]
    return "\n".join(lines)


def _turn(switch: Switch, on: bool) -> None:
    from . import override

    global active
    with _LOCK:
        active = (*(other for other in active if other is not switch), *[switch] * on)
        override.take(frozenset(_device_types()))


def _device_types() -> list[str]:
    return [kind for switch in active for kind in (("cuda", "cpu") if switch.simulator else ("cuda",))]
