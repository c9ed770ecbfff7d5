from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, overload

MERGE_STACKS: int
SCHEDULE_COLUMNS: int

class AliasError(ValueError): ...

class Operand:
    framework: str
    dtype: str
    shape: tuple[int, ...]
    stride_bytes: tuple[int, ...]
    alignment_bytes: int
    device: tuple[int, int]
    address: int
    writable: bool
    element_bytes: int
    def __init__(
        self,
        address: int,
        device: tuple[int, int],
        dtype: str,
        element_bytes: int,
        shape: Sequence[int],
        stride_bytes: Sequence[int],
        writable: bool,
        /,
    ) -> None: ...
    def overlaps(self, other: Operand, /) -> bool: ...
    def same_as(self, other: Operand, /) -> bool: ...

class Kernel:
    dynamic_shared_bytes: int

class DeviceFacts:
    compute_units: int
    l2_bytes: int

class Library:
    def __init__(self, names: Sequence[str], advice: str, /) -> None: ...

class Driver:
    def architecture(self) -> str: ...
    def facts(self) -> DeviceFacts: ...
    def runtime_version(self) -> tuple[int, int]: ...
    def load(
        self, image_path: str, name: str, threads: int, dynamic_shared_bytes: int, overlaps_previous: bool, /
    ) -> Kernel: ...

class Launch:
    @overload
    def __init__(
        self, kernel: Kernel, groups: int | tuple[int, int, int], layout: str, fields: Mapping[str, object], /
    ) -> None: ...
    @overload
    def __init__(self, launcher: Callable[[int, Sequence[int]], None], slots: Sequence[int], /) -> None: ...
    def arguments(self, slots: Sequence[Operand], /) -> bytes: ...

class Buffer:
    def __init__(
        self,
        allocate: Callable[..., Any] | None,
        workspace_offset_bytes: int,
        dtype: str,
        shape: Sequence[int],
        stride_bytes: Sequence[int],
        token_axis: int | None,
        /,
    ) -> None: ...

class AliasRule:
    def __init__(
        self, names: Sequence[str], written: Sequence[int], in_place: Sequence[tuple[int, int]], /
    ) -> None: ...
    def check(self, arguments: Sequence[Operand], /) -> None: ...

class Plan:
    def __init__(
        self,
        *,
        driver: Driver,
        current_stream: Callable[[], int] | None,
        allocate_workspace: Callable[[], Any] | None,
        workspace_bytes: int,
        buffers: Sequence[Buffer],
        launches: Sequence[Launch],
        aliases: AliasRule,
        hooks: Sequence[Callable[[tuple[Any, ...], Sequence[Operand]], None]],
        costly_hooks: Sequence[Callable[[tuple[Any, ...], Sequence[Operand]], None]],
        results: Sequence[int],
        wrap_result: Callable[[Any, tuple[Any, ...]], Any] | None,
        any_length: bool,
        token_axis: int | None,
    ) -> None: ...

class Parameter:
    def __init__(self, name: str, growing_axis: int, may_view: int, token_axis: int | None, /) -> None: ...

class Dispatcher:
    def __init__(
        self,
        parameters: Sequence[Parameter],
        packed_by: int,
        adapt: Callable[[int, tuple[Any, ...]], Any],
        make_plan: Callable[[Sequence[Operand], tuple[Any, ...]], Plan],
        differentiate: Callable[[tuple[Any, ...], tuple[Any, ...]], Any],
        /,
    ) -> None: ...
    def call(self, arguments: tuple[Any, ...], options: tuple[Any, ...], /) -> Any: ...
    def describe_all(self, arguments: tuple[Any, ...], /, takes_gradients: bool = False) -> list[Operand]: ...
    def widened(self, operands: Sequence[Operand], /) -> list[Operand]: ...
    def cached_plans(self) -> int: ...
    def forget_plans(self) -> None: ...

class Interception:
    @property
    def _active(self) -> bool: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...

class Outside:
    def __init__(self, name: str, recorded: Operand, written: bool, /) -> None: ...

class Stage:
    def __init__(
        self,
        driver: Driver,
        current_stream: Callable[[], int] | None,
        launches: Sequence[Launch],
        slots: Sequence[Operand],
        moving: Sequence[tuple[int, int]],
        /,
    ) -> None: ...

class Callback:
    def __init__(self, function: Callable[[Mapping[str, Any]], object], costly: bool, /) -> None: ...

class Anchor:
    def __init__(self, array: object, /) -> None: ...
    def moved(self) -> bool: ...

class Inspected:
    def __init__(self, anchor: Anchor, name: str, input_index: int, /) -> None: ...

class Inspection:
    def __init__(self, items: Sequence[Inspected], /) -> None: ...

class Replay:
    def __init__(
        self,
        steps: Sequence[Stage | Callback | Inspection],
        inputs: Sequence[Outside],
        fixed: Sequence[Outside],
        adapt: Callable[[str, Any], Operand],
        /,
    ) -> None: ...
    def run(self, replacements: dict[str, Any], /) -> None: ...

def describe(array: object, name: str, /) -> Operand: ...
def loaded_libraries() -> list[bytes]: ...
def open_cuda(device_index: int, /) -> Driver: ...
def open_hip(device_index: int, runtime: Library, /) -> Driver: ...
def open_simulator() -> Driver: ...
def relabel_as_bfloat16(capsule: object, /) -> None: ...
def framework_name(array: object, /) -> str: ...
def layouts() -> dict[str, tuple[int, dict[str, tuple[int, int]]]]: ...
def attention_row_splits(filling_tiles: int, tile_keys: int, keys: int, rows: int, /) -> int: ...
def attention_most_row_splits(tile_keys: int, rows: int, /) -> int: ...
def attention_split_limit(rule: Sequence[int], keys: int, rows: int, groups: int, /) -> int: ...
def attention_keys_in_each_split(keys: int, splits: int, /) -> int: ...
def attention_is_thin(keys: int, rows: int, thin_keys: int, /) -> bool: ...
def attention_divide(n: int, inverse: int, shift: int, /) -> int: ...
def attention_row_tiles(q_len: int, head_ratio: int, tile_rows: int, listed: bool, /) -> int: ...
