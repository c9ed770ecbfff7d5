"""What autograd knows of the ops: which have a derivative, what each keeps, and what is refused."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..dispatch.errors import UnsupportedError
from ..dispatch.frameworks import Array
from ..dispatch.validation import ELEMENT_TYPES
from .op_results import DIFFERENTIABLE, EFFECTS

Arguments = Mapping[str, Any]
Call = Callable[[str, Sequence[Any], Arguments], Any]

_INFERENCE_ONLY = ("block_table", "indices", "state_indices", "new_k")
_RESULTS = {
    "attention": ("out", "lse"),
    "causal_conv1d": ("out", "final_state"),
    "gated_delta_rule": ("out", "final_state"),
}
_ADVICE = "use torch.no_grad(), or detach it"


def needing_gradients(arguments: Arguments) -> list[str]:
    return [
        name for name, value in arguments.items() if isinstance(value, torch.Tensor) and value.requires_grad
    ]


def refuse_underivable(function: str, arguments: Arguments) -> None:
    """Of a call in which autograd is on."""
    if not (needing := needing_gradients(arguments)):
        return
    if function not in DIFFERENTIABLE:
        raise UnsupportedError(
            f"{needing[0]} requires a gradient, and {function} has no derivative; {_ADVICE}"
        )
    given = [*_INFERENCE_ONLY, *sorted(EFFECTS[function].written)]
    faults = [name for name in given if arguments.get(name) is not None]
    if function == "attention":
        types = {name: str(arguments[name].dtype).removeprefix("torch.") for name in "kv"}
        faults += [f"a quantised {name}" for name, dtype in types.items() if dtype not in ELEMENT_TYPES]
    if faults:
        raise UnsupportedError(
            f"{needing[0]} requires a gradient, and {faults[0]} is for inference only; {_ADVICE}"
        )
    for name in needing:
        if name not in DIFFERENTIABLE[function]:
            raise UnsupportedError(f"{name} requires a gradient, which {function} does not give; detach it")


class Derivative(NamedTuple):
    """The two halves of `torch.library.register_autograd`, for one op."""

    function: str
    names: Sequence[str]
    """Of its arguments."""
    backward_names: Sequence[str]
    call: Call

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arguments = dict(zip(self.names, inputs, strict=True))
        refuse_underivable(self.function, arguments)
        ctx.needing = needing_gradients(arguments)
        ctx.devices = {n: x.device for n in DIFFERENTIABLE[self.function] if (x := arguments[n]) is not None}
        if self.function == "attention":
            arguments |= {"out": output[0], "lse": output[1] if arguments["return_lse"] else None}
        kept = {name: arguments[name] for name in self.backward_names if name in arguments}
        ctx.tensor_names = [name for name, value in kept.items() if isinstance(value, torch.Tensor)]
        ctx.save_for_backward(*[kept.pop(name) for name in ctx.tensor_names])
        ctx.options, ctx.out = kept, _Described.of(output[0] if isinstance(output, tuple) else output)
        ctx.set_materialize_grads(False)

    def backward(self, ctx: Any, *incoming: Array | None) -> tuple[Array | None, ...]:
        if all(gradient is None for gradient in incoming):
            return (None,) * len(self.names)
        if torch.is_grad_enabled():
            raise UnsupportedError(f"create_graph is set, and {self.function} has no second derivative")
        arguments = ctx.options | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        results = _RESULTS.get(self.function, ("out",))
        grads = {f"grad_{name}": gradient for name, gradient in zip(results, incoming, strict=True)}
        if grads["grad_out"] is None:
            grads["grad_out"] = ctx.out.zeros()
        if self.function == "attention" and arguments["lse"] is None:  # the op itself was called, without one
            inputs = {name: value for name, value in arguments.items() if name in self.names}
            arguments["lse"], grads["grad_lse"] = (
                self.call("attention", (), inputs | {"return_lse": True})[1],
                None,
            )
        found = self.call(f"{self.function}_backward", (), arguments | grads)
        by_name = dict(zip(ctx.devices, found if isinstance(found, tuple) else (found,), strict=True))
        return tuple(
            by_name[name].to(ctx.devices[name]) if name in ctx.needing else None for name in self.names
        )


class _Described(NamedTuple):
    shape: Sequence[int]
    dtype: Any
    device: Any

    @staticmethod
    def of(tensor: Array) -> "_Described":
        return _Described(tensor.shape, tensor.dtype, tensor.device)

    def zeros(self) -> Array:
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)
