"""Operations, the kernels that compete for them, and `explain`."""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import numpy as np

from .. import _native
from . import switches
from .errors import UnsupportedError
from .frameworks import Array, export_capsule, has_dlpack
from .lowering import alias_rule, lower
from .operand import HOST, Device, Operand, Platform
from .plan import Plan
from .targets import Target, target_of

Request = TypeVar("Request")
Arguments = ParamSpec("Arguments")

Operands = Mapping[str, Operand | None]
Matcher = Callable[[Request, Plan], str | None]
"""Adds its kernel's launches to the plan, or returns the reason why it cannot take the request."""


@dataclass(frozen=True)
class OnlyOn(Generic[Request]):
    """A matcher that other architectures neither ask nor list among those that declined."""

    architecture: str
    matcher: Matcher[Request]

    def __call__(self, request: Request, plan: Plan) -> str | None:
        return self.matcher(request, plan)


USER_MATCHERS: dict[str, dict[str, Callable[[Operands, Mapping[str, Any], Plan], str | None]]] = {}
"""By operation and kernel. They see the call's arguments and options, and the newest is asked first."""

MAX_EXTENT = 2**29
"""Positions and their differences are 32-bit inside the kernels; byte offsets are 64-bit."""


@dataclass(frozen=True)
class Parameter:
    """One array argument of an operation. The first one decides the device and the kind of the results."""

    name: str
    growing_axis: int = 0
    """From the end: the axis along which a cache grows, so that growing does not mean planning again."""
    small: Literal["integer", "real"] | None = None
    """Set for one that may also be a list, flat or nested, or a host array beside device arrays."""
    may_view: str | None = None
    """Another argument of which this one is often a view, which a kernel can then load once."""
    updated: bool = False
    """Where it is written, its old contents matter too: they are read, or a part of them is kept."""


class Operation(Generic[Request]):
    """`validate(plan, operands, *options)` checks a call, declares its results and returns the request.

    The first of `matchers` to take the request wins.

    `token_axes` lets one plan serve a bucket of token totals, in calls that give the argument `packed_by`, if
    one is named. It has the axis of every argument, result and temporary whose extent is the total.
    """

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        validate: Callable[..., Request],
        matchers: Mapping[str, Matcher[Request]],
        *,
        token_axes: Mapping[str, int] | None = None,
        packed_by: str | None = None,
    ) -> None:
        self.name = name
        self.parameters = parameters
        self.validate = validate
        self.matchers = matchers
        self.token_axes = token_axes or {}
        self.names = [parameter.name for parameter in parameters]
        self.option_names = list(inspect.signature(validate).parameters)[2:]
        slots = {None: -1} | {name: slot for slot, name in enumerate(self.names)}
        native_parameters = [
            _native.Parameter(p.name, p.growing_axis, slots[p.may_view], self.token_axes.get(p.name))
            for p in parameters
        ]
        weak = weakref.proxy(self)  # the collector cannot see a cycle through native code
        self.dispatcher = _native.Dispatcher(
            native_parameters,
            slots[packed_by],
            partial(Operation.adapt, weak),
            partial(Operation._make_native_plan, weak),
            partial(Operation._differentiate, weak),
        )
        self.call = self.dispatcher.call
        OPERATIONS[self.dispatcher] = self
        switches.KNOWN_NAMES.update(matchers)

    def validated(
        self, operands: Operands, options: tuple[Any, ...], target: Target | None = None
    ) -> tuple[Plan, Request]:
        """A plan that declares the call's results and has no launches yet, and the request."""
        device = self._common_device(operands)
        start = Plan(self.name, target or target_of(device), device, len(self.parameters))
        if USER_MATCHERS.get(self.name):  # they may go by any extent, also to decline
            start.any_length = start.any_total = False
        return start, self.validate(start, operands, *options)

    def plan(self, operands: Operands, options: tuple[Any, ...], target: Target | None = None) -> Plan:
        """A pure function of descriptions. `target` defaults to that of the operands' device."""
        start, request = self.validated(operands, options, target)
        named_options = dict(zip(self.option_names, options, strict=True))
        matchers: dict[str, Callable[[Plan], str | None]] = {
            name: partial(matcher, operands, named_options)
            for name, matcher in reversed(USER_MATCHERS.get(self.name, {}).items())
        }
        matchers |= {
            name: partial(matcher, request)
            for name, matcher in self.matchers.items()
            if not isinstance(matcher, OnlyOn) or matcher.architecture == start.target.architecture
        }

        chosen: Plan | None = None
        declined = {}
        for name, matcher in matchers.items():
            candidate = start.fork()
            reason = _try_matcher(name, matcher, candidate)
            if reason is None and chosen is None:
                chosen = candidate
            else:
                declined[name] = reason or f"{chosen and chosen.matcher} is preferred"
        if chosen is None:
            reasons = "".join(f"\n  {name}: {reason}" for name, reason in declined.items())
            raise UnsupportedError(f"no kernel takes this {self.name} call:{reasons}")
        chosen.declined = declined
        return chosen

    def explain(self, arguments: tuple[Array, ...], options: tuple[Any, ...]) -> Plan:
        described = self.dispatcher.describe_all(arguments, takes_gradients=True)
        plan = self._plan_call(described, options)
        alias_rule(plan, self.names).check(described)
        return plan

    def _make_native_plan(
        self, described: Sequence[_native.Operand], options: tuple[Any, ...]
    ) -> _native.Plan:
        plan = self._plan_call(described, options)
        switches.log(plan)
        return lower(plan, self.names, described)

    def _differentiate(self, arguments: tuple[Array, ...], options: tuple[Any, ...]) -> Any:
        """A valid call with a torch tensor that needs a gradient. It comes back here with autograd off."""
        from ..integrations import ops

        names = (*self.names, *self.option_names)
        return ops.differentiate(self.name, dict(zip(names, (*arguments, *options), strict=True)))

    def _plan_call(self, described: Sequence[_native.Operand], options: tuple[Any, ...]) -> Plan:
        """For the call's bucket of token totals where that can be done, and else for the call alone."""
        operands, widened = self.operands(described), self.dispatcher.widened(described)
        if widened:
            own, _ = self.validated(operands, options)  # so that an error names the caller's shapes
            with_tokens = [operand for name in self.token_axes if (operand := operands.get(name))]
            # An upload or a copy of such an argument is of one size.
            if own.any_total and all(operand.device == own.device for operand in with_tokens):
                with suppress(UnsupportedError):  # the bucket's end may lie past a limit
                    plan = self.plan(self.operands(widened), options)
                    if plan.any_total and self.token_axes.keys().isdisjoint(plan.densified):
                        plan.token_axes, plan.results = self.token_axes, own.results
                        plan.most_tokens = widened[0].shape[self.token_axes[self.names[0]]]
                        return plan
        return self.plan(operands, options)

    def operands(self, described: Sequence[_native.Operand]) -> Operands:
        operands: dict[str, Operand | None] = dict.fromkeys(self.names)
        for slot, (name, array) in enumerate(zip(self.names, described, strict=True)):
            if array.framework == "absent":
                continue
            if max(array.shape, default=0) > MAX_EXTENT:
                raise UnsupportedError(f"{name} has shape {array.shape}; an axis is limited to {MAX_EXTENT}")
            device = Device(Platform(array.device[0]), array.device[1])
            viewed = self.parameters[slot].may_view
            same_start = viewed and described[self.names.index(viewed)].address == array.address
            operands[name] = Operand(
                name,
                slot,
                array.dtype,
                array.shape,
                array.stride_bytes,
                array.alignment_bytes,
                device,
                array.writable,
                starts_at=viewed if same_start else None,
            )
        return operands

    def _common_device(self, operands: Operands) -> Device:
        given = [(p, operand) for p in self.parameters if (operand := operands.get(p.name))]
        for parameter, operand in given:
            lead = given[0][1]
            if operand.device != lead.device and not (parameter.small and operand.device == HOST):
                raise ValueError(
                    f"{operand.name} is on {operand.device} and {lead.name} is on {lead.device}; "
                    "one device is wanted"
                )
        return given[0][1].device if given else HOST

    def adapt(self, index: int, arguments: tuple[Array, ...]) -> Any:
        parameter, value = self.parameters[index], arguments[index]
        if has_dlpack(value):
            return export_capsule(value, arguments[0])
        if parameter.small and isinstance(value, list | tuple):
            return _list_as_array(parameter, value)
        also = ", or a list" if parameter.small else ""
        raise TypeError(
            f"{parameter.name} is a {type(value).__name__}; "
            f"a NumPy, torch, CuPy or DLPack array{also} is wanted"
        )


def _try_matcher(name: str, matcher: Callable[[Plan], str | None], plan: Plan) -> str | None:
    if reason := switches.turned_off(name):
        return reason
    plan.matcher = name
    try:
        if reason := matcher(plan):
            return reason
        plan.finish()
    except UnsupportedError as past_a_limit:
        return str(past_a_limit)
    return switches.turned_off(*plan.kernels)


def _list_as_array(parameter: Parameter, values: Sequence[object]) -> Array:
    kinds, dtype = ("iu", np.int64) if parameter.small == "integer" else ("iuf", np.float64)
    try:
        array = np.array(values)
    except (ValueError, TypeError) as error:
        raise TypeError(
            f"{parameter.name} is not a list of {parameter.small} numbers, or of equally long rows: {error}"
        ) from None
    if array.size and array.dtype.kind not in kinds:
        raise TypeError(f"{parameter.name} is a list of {array.dtype}; {parameter.small} numbers are wanted")
    return array.astype(dtype, copy=False)


OPERATIONS: weakref.WeakValueDictionary[_native.Dispatcher, Operation[Any]] = weakref.WeakValueDictionary()


class Explaining(_native.Interception):
    """Inside its `with` block, each of this thread's calls returns its plan."""

    def _intercept(
        self, dispatcher: _native.Dispatcher, arguments: tuple[Array, ...], options: tuple[Any, ...]
    ) -> Plan:
        return OPERATIONS[dispatcher].explain(arguments, options)

    def _switches(self) -> tuple[()]:
        return ()


def explain(function: Callable[Arguments, Any], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Plan:
    """The plan for `function(*args, **kwargs)`. Launches nothing, and reads no array's contents."""
    if callable(function) and function in OWN_EXPLAINERS:
        return OWN_EXPLAINERS[function](*args, **kwargs)
    expect_public(function)
    with Explaining():
        plan: Plan = function(*args, **kwargs)
    return plan


OWN_EXPLAINERS: dict[Callable[..., Any], Callable[..., Plan]] = {}
"""For the drop-in calls: what takes such a function's arguments and returns its plan."""
_PUBLIC_FUNCTIONS: list[Callable[..., Any]] = []
Function = TypeVar("Function", bound=Callable[..., Any])


def explainable(function: Function) -> Function:
    """Marks a public function that does nothing but return the result of one `Operation.call`."""
    _PUBLIC_FUNCTIONS.append(function)
    return function


def expect_public(function: Callable[..., Any]) -> None:
    if function not in _PUBLIC_FUNCTIONS:
        names = ", ".join(f"hrx.{known.__name__}" for known in _PUBLIC_FUNCTIONS)
        raise TypeError(f"function is {function!r}; one of {names} is wanted")
