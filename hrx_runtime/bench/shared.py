"""The attention rows whose targets are for the kernels that every card runs, a Radeon included."""

from dataclasses import replace
from functools import partial

from .attention import Shape, prepare
from .caches import against_dense
from .case import Case

Unmasked = partial(Shape, causal=False)

BESIDE_TORCH = (
    ("32:8, d128, 4096 causal", 1.05, Shape(32, 8, 128, 4096, 4096)),
    ("32:4, d128, 16 on 32768", 1.5, Shape(32, 4, 128, 16, 32768)),
    ("32:4, d128, 64 on 65536", 1.0, Shape(32, 4, 128, 64, 65536)),
    ("16:2, d256, 256 on 65536", 0.85, Shape(16, 2, 256, 256, 65536)),
    ("32:32, d96, 4096 causal", 1.0, Shape(32, 32, 96, 4096, 4096)),
    ("batch 8, 16:16, d72, 729", 1.0, Unmasked(16, 16, 72, 729, 729, batch=8)),
    (
        "batch 2, 10:10, d64, 4096 on 77, float16",
        1.0,
        Unmasked(10, 10, 64, 4096, 77, batch=2, dtype="float16"),
    ),
    ("batch 64, 12:12, d32, 128, float16", 1.0, Unmasked(12, 12, 32, 128, 128, batch=64, dtype="float16")),
    ("32:32, d192 and dv128, 4096 causal", 0.5, Shape(32, 32, 192, 4096, 4096, dv=128)),
    ("12:12, d64, 1500, float32", 0.8, Unmasked(12, 12, 64, 1500, 1500, dtype="float32")),
)

PREFILLS = {
    "32:8, d128, 512 on 16384": Shape(32, 8, 128, 512, 16384),
    "24:4, d256, 2048 on 32768": Shape(24, 4, 256, 2048, 32768),
}
DECODE_D128, DECODE_D256 = Shape(32, 8, 128, 1, 65536), Shape(24, 4, 256, 1, 65536)
BESIDE_DENSE = (
    *(
        (words, target, replace(shape, dtype="float16") if kind == "ggml" else shape, kind)
        for kind, target in (("paged", 0.92), ("q8_0", 0.9), ("q4_0", 0.9), ("fp8", 0.9), ("ggml", 0.85))
        for words, shape in PREFILLS.items()
    ),
    ("decode, 32:8, d128, 65536 keys", 1.4, DECODE_D128, "q8_0"),
    ("decode, 32:8, d128, 65536 keys", 1.4, DECODE_D128, "fp8"),
    ("decode, 32:8, d128, 65536 keys", 1.6, DECODE_D128, "q4_0"),
    ("decode, 24:4, d256, 65536 keys", 1.4, DECODE_D256, "q8_0"),
    ("24:4, d256, 4 on 65536", 1.2, replace(DECODE_D256, q_len=4), "q8_0"),
    ("decode, 16:2, d512, 32768 keys", 1.2, Shape(16, 2, 512, 1, 32768), "q8_0"),
    ("12:12, d128, 16384", 5.0, Unmasked(12, 12, 128, 16384, 16384), "block mask"),
)

CASES = [
    *(
        Case(f"A{number}", words, target, partial(prepare, shape), shared=True, rivals=("FA2",))
        for number, (words, target, shape) in enumerate(BESIDE_TORCH, start=1)
    ),
    *(
        Case(f"C{number}", f"{words}, {kind}", target, partial(against_dense, shape, kind), shared=True)
        for number, (words, target, shape, kind) in enumerate(BESIDE_DENSE, start=1)
    ),
]
