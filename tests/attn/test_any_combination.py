"""Every argument, shape and layout drawn together. No valid combination is refused."""

import numpy as np
from cache_layouts import QUANTIZED, offsets, packed, paged, random_cache
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, FLOAT16, FLOAT32, normal, picker, restrided

from hrx_runtime.attn.reference import NMSE_BOUNDS, attention_reference, nmse

BATCH = 3


def draw_options(rng, q_heads, q_len, kv_len, dv):
    mask_shape = np.where(rng.random(4) < 0.6, (BATCH, q_heads, q_len, kv_len), 1)
    hidden = rng.random(mask_shape) < rng.choice([0.2, 0.9])
    options = {
        "scale": 0.09,
        "causal": True,
        "window_size": tuple(rng.integers(-1, 150, 2)),
        "mask": ~hidden if rng.integers(2) else np.where(hidden, -np.inf, normal(rng, mask_shape, FLOAT32)),
        "sinks": rng.standard_normal(q_heads),
        "softcap": 3.0,
        "alibi_slopes": rng.random(q_heads) / 8,
        "gate": normal(rng, (BATCH, q_len, q_heads, dv)),
        "indices": rng.integers(-3, kv_len + 3, (BATCH, q_len, rng.choice([1, 40, 200]))),
        "k_scale": 0.8,
        "v_scale": 2.5,
    }
    return {name: value for name, value in options.items() if rng.random() < 0.35}


def of_sequence(options, index, q_len):
    own = {name: options[name][index : index + 1, :q_len] for name in ("gate", "indices") if name in options}
    if "mask" in options:
        own["mask"] = options["mask"][index % len(options["mask"])][None, :, :q_len]
    return options | own


@settings(max_examples=300)
@given(seed=st.integers(0, 2**32 - 1))
def test_any_combination(backend, seed):
    rng = np.random.default_rng(seed)
    pick = picker(rng)

    q_len, kv_len = pick(1, 2, 7, 15, 16, 17, 45), int(rng.integers(1, 400))
    q_heads, kv_heads = pick((1, 1), (4, 1), (6, 2), (3, 3), (18, 1))
    d, dv = pick((64, 64), (32, 96), (128, 128), (192, 128), (320, 288), (50, 21), (72, 72))
    dtype = pick(FLOAT16, BFLOAT16, FLOAT32)
    storage = pick(dtype, dtype, FLOAT16, pick(*QUANTIZED) if d % 32 == 0 else "fp8")
    (k, k_values), (v, v_values) = (random_cache(rng, (BATCH, kv_len, kv_heads, n), storage) for n in (d, dv))
    q = normal(rng, (BATCH, q_len, q_heads, d), dtype)
    options = draw_options(rng, q_heads, q_len, kv_len, dv)

    call = dict(options)
    q_lens, kv_lens = [q_len] * BATCH, rng.integers(0, kv_len + 1, BATCH)
    call["q"], call["k"], call["v"] = q, k, v
    if rng.integers(2):
        q_lens = rng.integers(0, q_len + 1, BATCH)
        call |= {name: packed(call[name], q_lens) for name in ("q", "gate", "indices") if name in call}
        call["cu_seqlens_q"] = offsets(q_lens)
    keys = pick("dense", "paged", "packed")
    if keys == "paged":
        call["k"], call["v"], layout = paged(rng, (k, v), kv_lens, pick(1, 5, 16, 128))
    elif keys == "packed":
        call["k"], call["v"], layout = (
            packed(k, kv_lens),
            packed(v, kv_lens),
            {"cu_seqlens_k": offsets(kv_lens)},
        )
    else:
        layout = {"kv_lens": kv_lens}
    if "mask" in call and rng.integers(2):
        call["max_visible"] = pick(5, 60, 300)
    if rng.integers(2):
        call["out"] = np.full((*call["q"].shape[:-1], dv), np.nan, dtype)
    if dv % 32 == 0 and rng.integers(2):
        call["out_q8"] = np.zeros((*call["q"].shape[:-1], dv // 32 * 36), np.uint8)

    out, lse = backend.attention(
        **{name: restrided(rng, x) for name, x in (call | layout).items()}, return_lse=True
    )

    expected = [
        attention_reference(
            q[i : i + 1, :length],
            k_values[i : i + 1],
            v_values[i : i + 1],
            kv_lens=kv_lens[i : i + 1],
            **of_sequence(options, i, length),
        )
        for i, length in enumerate(q_lens)
    ]
    expected_out, expected_lse = (np.concatenate(parts, axis=1) for parts in zip(*expected, strict=True))
    assert nmse(out.reshape(expected_out.shape), expected_out) < NMSE_BOUNDS[dtype.name]
    rounded = storage in QUANTIZED or storage != dtype  # q or K passes through 16 bits
    tolerance = (2**-5 if dtype == BFLOAT16 else 2**-8) if rounded else 2e-5
    np.testing.assert_allclose(lse.reshape(expected_lse.shape), expected_lse, atol=tolerance, rtol=2e-5)
