"""Binds a plan to a device and to the caller's framework, so that native code can run it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from .. import _native
from .frameworks import Array, Framework, as_kind_of_lead, dlpack_stream, framework_for
from .operand import HOST, Operand
from .plan import Buffer, ContentCheck, Inline, PerToken, Plan, Step
from .targets import driver_of, load_kernel

Hook = Callable[[tuple[Array, ...], Sequence[_native.Operand]], None]


def alias_rule(plan: Plan, names: Sequence[str]) -> _native.AliasRule:
    in_place = [(written.slot, read.slot) for written, read in plan.in_place]
    return _native.AliasRule(names, [operand.slot for operand in plan.written], in_place)


def lower(plan: Plan, names: Sequence[str], arguments: Sequence[_native.Operand]) -> _native.Plan:
    lead = arguments[0].framework
    framework = framework_for(lead, plan.device)
    current_stream = None if plan.device == HOST else framework.stream_reader(plan.device)

    hooks: list[Hook] = []
    costly_hooks: list[Hook] = []
    for slot, argument in enumerate(arguments):
        if current_stream and argument.framework in {"torch", "cupy"} - {lead} and argument.device != HOST:
            hooks.append(partial(_wait_for_own_stream, plan, slot, argument.framework, current_stream))
    for content in plan.content_checks:
        on_host = all(operand.device == HOST for operand in content.operands)
        (hooks if on_host else costly_hooks).append(_content_hook(content, names, arguments))

    lead_axis = _token_axis(plan, names[0], len(arguments[0].shape))
    allocate_workspace = framework.allocator((plan.workspace_bytes,), "uint8", plan.device)

    return _native.Plan(
        driver=driver_of(plan.device),
        current_stream=current_stream,
        allocate_workspace=allocate_workspace if plan.workspace_bytes else None,
        workspace_bytes=plan.workspace_bytes,
        buffers=[_native_buffer(plan, buffer, framework) for buffer in plan.buffers],
        launches=[native_launch(plan, step, token_axis=lead_axis) for step in plan.steps],
        aliases=alias_rule(plan, names),
        hooks=hooks,
        costly_hooks=costly_hooks,
        results=[operand.slot for operand in plan.results],
        wrap_result=as_kind_of_lead if lead == "dlpack" else None,
        any_length=plan.any_length,
        token_axis=lead_axis,
    )


def _token_axis(plan: Plan, name: str, rank: int) -> int | None:
    return plan.token_axes[name] % rank if name in plan.token_axes else None


def _native_buffer(plan: Plan, buffer: Buffer, framework: Framework) -> _native.Buffer:
    operand, offset_bytes, device = buffer.operand, buffer.workspace_offset_bytes, plan.device
    axis = _token_axis(plan, operand.name, operand.rank)
    allocate: Callable[..., Array] | None
    if offset_bytes is not None:
        allocate = None
    elif axis is None:
        allocate = framework.allocator(operand.shape, operand.dtype, device)
    else:
        outer, inner = operand.shape[:axis], operand.shape[axis + 1 :]
        # Every layer of a step has the same total.
        allocate = lru_cache(maxsize=8)(
            lambda tokens: framework.allocator((*outer, tokens, *inner), operand.dtype, device)
        )
    return _native.Buffer(
        allocate, offset_bytes or 0, operand.dtype, operand.shape, operand.stride_bytes, axis
    )


def native_launch(
    plan: Plan, step: Step, first_slot: int = 0, token_axis: int | None = None
) -> _native.Launch:
    """`first_slot` is where the plan's slots start among those that the launch is run on.

    `token_axis` is the first argument's, if the plan is for a bucket of token totals.
    """

    def count(value: int) -> int | tuple[int, int, int]:
        if token_axis is None or not isinstance(value, PerToken):
            return value
        return first_slot, token_axis, value // plan.most_tokens

    if step.launcher:
        pointers = [value for value in step.fields.values() if isinstance(value, Operand)]
        return _native.Launch(step.launcher, [first_slot + operand.slot for operand in pointers])
    fields: dict[str, object] = {}
    for name, value in step.fields.items():
        if isinstance(value, Operand):
            fields[name] = (first_slot + value.slot, value.axes)
        elif isinstance(value, Inline):
            fields[name] = value._replace(slot=first_slot + value.slot)
        elif isinstance(value, int):
            fields[name] = count(value)
        elif value is not None:
            fields[name] = value
    return _native.Launch(load_kernel(plan.device, step.kernel.name), count(step.groups), step.layout, fields)


def _content_hook(content: ContentCheck, names: Sequence[str], arguments: Sequence[_native.Operand]) -> Hook:
    readers = [
        (operand.slot, framework_for(arguments[operand.slot].framework, operand.device).to_numpy)
        for operand in content.operands
    ]

    def hook(arrays: tuple[Array, ...], described: Sequence[_native.Operand]) -> None:
        shapes = {name: operand.shape for name, operand in zip(names, described, strict=True)}
        content.check(shapes, *(read(arrays[slot]) for slot, read in readers))

    return hook


def _wait_for_own_stream(
    plan: Plan,
    slot: int,
    framework: str,
    current_stream: Callable[[], int],
    arrays: tuple[Array, ...],
    _: object,
) -> None:
    """An array of another library than the call's may still be being written on that library's stream."""
    stream = current_stream()
    if stream != framework_for(framework, plan.device).stream_reader(plan.device)():
        array = arrays[slot].detach() if framework == "torch" else arrays[slot]
        array.__dlpack__(stream=dlpack_stream(plan.device, stream))
