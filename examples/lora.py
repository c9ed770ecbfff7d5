"""Fine-tunes a pretrained model with PEFT's LoRA: `python examples/lora.py`. Needs transformers and peft.

It trains three times from the same start: once with stock attention, and twice after `hrx.patch`. The losses
follow stock's, and the two patched runs end with the same bits in every weight.
"""

import argparse
import sys
from typing import Any

import peft
import torch
import transformers

import hrx_runtime as hrx

TEXTS = [
    "The lighthouse on Vell Island is painted green.",
    "Its keeper feeds the gulls at noon.",
]
LOSS_TOLERANCE = 0.02


def train(name: str, batch: Any, steps: int, patched: bool) -> tuple[list[float], torch.Tensor]:
    """Returns each step's loss, and the adapters' last weights."""
    torch.manual_seed(0)
    device = batch["input_ids"].device
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    if patched:
        hrx.patch(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM")).train()

    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(adapters, lr=1e-3), []
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for _ in range(steps):
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, torch.cat([weight.detach().flatten() for weight in adapters])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Trains with and without these kernels, and compares.")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args(argv)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    (stock, _), (ours, weights), (_, again) = (
        train(args.model, batch, args.steps, patched) for patched in (False, True, True)
    )
    print("step  stock   patched")
    for step, (theirs, own) in enumerate(zip(stock, ours, strict=True), start=1):
        print(f"{step:4}  {theirs:.4f}  {own:.4f}")
    follows = all(
        abs(own - theirs) < LOSS_TOLERANCE * theirs for theirs, own in zip(stock, ours, strict=True)
    )
    repeats = torch.equal(weights, again)
    print(f"The losses {'follow' if follows else 'DIFFER from'} stock's.")
    print(f"The weights of two patched runs are {'bit-identical' if repeats else 'DIFFERENT'}.")
    return 0 if follows and repeats else 1


if __name__ == "__main__":
    sys.exit(main())
