"""Time and peak memory of a LoRA step through a few real-sized layers, patched against stock."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import peft
import torch
import transformers
from rich.table import Table

from ..dispatch.frameworks import Array
from ..integrations.patching import patch
from .models import DIFFERENCE_BOUND, LAYERS, MODELS, REPEATS, Model

TOKENS = 4096
ADAPTED = ("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "out_proj")
TRAINED = tuple(model for model in MODELS if model.model_type in ("gpt_oss", "qwen3_5_text"))


@dataclass(frozen=True)
class Row:
    model: str
    backend: str
    step_seconds: float
    peak_bytes: int
    """Beyond the weights."""
    difference: float
    """Of the adapters' gradients from the patched model's, relative."""

    @property
    def agrees(self) -> bool:
        return self.difference < DIFFERENCE_BOUND


def run(models: Sequence[Model] = TRAINED, device: str = "cuda") -> list[Row]:
    rows: list[Row] = []
    for model in models:
        try:
            rows += _measure(model, device)
        except torch.OutOfMemoryError:
            print(f"Left out, for want of room: some rows of {model.name}")
    return rows


def table(rows: Sequence[Row]) -> Table:
    shown = Table("model", "backend", title=f"A LoRA step of {TOKENS} tokens through {LAYERS} layers")
    for heading in ("ms", "peak GiB", "difference"):
        shown.add_column(heading, justify="right")
    for row in rows:
        difference = f"{row.difference:.3f}" + ("" if row.agrees else " [red]WRONG")
        figures = f"{1000 * row.step_seconds:.0f}", f"{row.peak_bytes / 2**30:.1f}", difference
        shown.add_row(row.model, row.backend, *figures)
    return shown


def _measure(spec: Model, device: str) -> Iterator[Row]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(spec.model_type, num_hidden_layers=LAYERS, **spec.sizes)
    with torch.device(device):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules=list(ADAPTED)), model)
        tokens = torch.randint(config.vocab_size, (1, TOKENS))
        grad_states = torch.randn(1, TOKENS, config.hidden_size, dtype=torch.bfloat16)

    patched = patch(model)
    step = partial(_gradients, model, tokens, grad_states)
    routed: dict[Any, Array] = {}
    yield Row(spec.name, "hrx.patch", *_time(step), difference=0.0)
    ours = _with_routing(model, routed, step)
    patched.undo()
    for backend in spec.stock_attention:
        model.set_attn_implementation(backend)
        try:
            figures, stock = _time(step), _with_routing(model, routed, step)
        except RuntimeError as refusal:  # as FLA's backward does on some cards
            print(f"Left out: {spec.name} with {backend}: {str(refusal).splitlines()[0]}")
        else:
            yield Row(spec.name, backend, *figures, float((stock - ours).norm() / ours.norm()))


def _gradients(model: Any, tokens: Array, grad_states: Array) -> Sequence[Array]:
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    with torch.enable_grad():
        gradients: Sequence[Array] = torch.autograd.grad(
            model(tokens, use_cache=False)[0], adapters, grad_states
        )
    return gradients


def _with_routing(model: Any, routed: dict[Any, Array], step: Callable[[], Sequence[Array]]) -> Array:
    """All gradients, with each router given what it saw first.

    Rounding would flip random experts, which alone takes stock bfloat16's gradients 0.5 from float32's.
    """

    def replay(router: Any, inputs: tuple[Array, ...]) -> Array:
        (states,) = inputs
        return routed.setdefault(router, states.detach()) + (states - states.detach())

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".router"):
                hooks.enter_context(module.register_forward_pre_hook(replay))
        return torch.cat([gradient.flatten().float() for gradient in step()])


def _time(step: Callable[[], object]) -> tuple[float, int]:
    """The step's time and peak memory."""
    seconds = []
    for _ in range(1 + REPEATS):  # the first one compiles and tunes
        torch.cuda.reset_peak_memory_stats()
        held_bytes = torch.cuda.memory_allocated()
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), torch.cuda.max_memory_allocated() - held_bytes
