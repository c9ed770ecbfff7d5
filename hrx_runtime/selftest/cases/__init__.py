"""The calls that a self-test makes. Between them they launch every gfx11 kernel."""

from ..problem import Case
from . import attention, cache, delta, gradients, sparse

CASES: dict[str, Case] = attention.CASES | delta.CASES | cache.CASES | sparse.CASES | gradients.CASES
