"""`hrx.explain` of a drop-in call, which does more than return one operation's result."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .. import _native
from ..dispatch.errors import UnsupportedError
from ..dispatch.frameworks import Array, framework_for
from ..dispatch.plan import Plan
from ..dispatch.registry import OWN_EXPLAINERS, Explaining, Function


class _Rehearsing(Explaining):
    """Keeps each call's plan, and returns results without contents, for the drop-in call to go on with."""

    def __init__(self) -> None:
        super().__init__()
        self.plans: list[Plan] = []

    def _intercept(self, dispatcher: Any, arguments: tuple[Array, ...], options: tuple[Any, ...]) -> Any:
        plan = super()._intercept(dispatcher, arguments, options)
        self.plans.append(plan)
        allocator = framework_for(_native.framework_name(arguments[0]), plan.device).allocator
        results = [
            arguments[x.slot] if x.slot < len(arguments) else allocator(x.shape, x.dtype, plan.device)()
            for x in plan.results
        ]
        return results[0] if len(results) == 1 else tuple(results)


def _explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    with _Rehearsing() as rehearsal:
        function(*args, **kwargs)
    if not rehearsal.plans:
        raise UnsupportedError(f"no kernel takes this {function.__name__} call, so it is left to torch")
    whole, *later = rehearsal.plans
    for plan in later:
        whole.steps += plan.steps
        whole.densified |= plan.densified
        whole.declined |= plan.declined
        whole.workspace_bytes = max(whole.workspace_bytes, plan.workspace_bytes)
    for plan in rehearsal.plans:
        whole.declined.pop(plan.matcher, None)
    return whole


def drop_in(function: Function) -> Function:
    """Marks a function that writes its arguments only through operations, so that it can be explained."""
    OWN_EXPLAINERS[function] = partial(_explain, function)
    return function
