"""Options that name one of a few choices."""

from collections.abc import Sequence

ACTIVATIONS = (None, "silu", "sigmoid")
"""In the order of `Activation` in hip/delta/params.h."""


def choice(name: str, value: object, choices: Sequence[str | None]) -> int:
    """The position of `value` among `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} is {value!r}; {' or '.join(map(repr, choices))} is wanted")
    return choices.index(value)


def activation_code(name: str, value: object, choices: Sequence[str | None]) -> int:
    return ACTIVATIONS.index(choices[choice(name, value, choices)])
