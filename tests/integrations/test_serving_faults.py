"""What a server does to a library: threads, streams, running out of memory, and Ctrl-C."""

import contextlib
import inspect
import itertools
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hrx_runtime as hrx
from hrx_runtime.bench import soak


def work(device, seed, q_len, kv_len=300):
    """Split decodes and the delta rule's prefill have workspaces, which two calls must not share."""
    generator = torch.Generator(device).manual_seed(seed)
    q, k, v = (
        torch.randn(1, tokens, 2, 32, generator=generator, device=device).half()
        for tokens in (q_len, kv_len, kv_len)
    )
    out = hrx.attention(q, k, v, causal=True, sinks=[0.5, seed])
    gates = q[..., 0].sigmoid()
    return out, *hrx.gated_delta_rule(q, out, out, -gates, gates, l2norm=True)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_threads_each_on_their_own_stream(device, repeats, threads):
    """The threads go first, so they also race to plan. Each shape is met by all, with other contents."""
    shapes = [(1, 700), (19, 90), (3, 333), (35, 61)]
    lengths = [shapes[turn % 4] for turn in repeats] if device == "cuda" else shapes
    start = threading.Barrier(threads)

    def calls(thread):
        return [work(device, 1000 * thread + index, *pair) for index, pair in enumerate(lengths)]

    def serve(thread):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            start.wait()
            return [[result.cpu() for result in results] for results in calls(thread)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(threads) as pool:
            together = list(pool.map(serve, range(threads)))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(
        together, [calls(thread) for thread in range(threads)], rtol=0, atol=0, check_device=False
    )


@contextlib.contextmanager
def little_memory(device, spare_bytes):
    if device == "cuda":
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + spare_bytes
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    else:
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (soak.process_bytes().mapped + spare_bytes, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize("too_large", ["result", "workspace"])
def test_the_call_after_running_out_of_memory_works(device, too_large):
    expected = work(device, 0, 20)
    row = torch.ones(1, 1, 1, 64, dtype=torch.float16, device=device)
    out = torch.zeros_like(row)
    many_rows = row[..., :1].expand(1, 2**24, 1, 64)  # 2 GiB as a result, or densified
    with little_memory(device, 256 << 20), pytest.raises((MemoryError, RuntimeError), match="memory"):
        hrx.attention(many_rows, row, row) if too_large == "result" else hrx.attention(
            row, many_rows, many_rows, out=out
        )
    assert not out.any()
    assert_identical(work(device, 0, 20), expected)


def test_running_out_of_memory_for_the_result_leaves_the_cache(device):
    row = torch.ones(1, 1, 1, 64, dtype=torch.float16, device=device)
    caches = torch.zeros(2, 1, 4, 1, 64, dtype=torch.float16, device=device)
    with little_memory(device, 256 << 20), pytest.raises((MemoryError, RuntimeError), match="memory"):
        hrx.flash_attn_with_kvcache(row.expand(1, 2**24, 1, 64), *caches, row, row, cache_seqlens=0)
    assert not caches.any()


def test_the_call_after_ctrl_c_during_a_stream_of_calls_works(device):
    expected = work(device, 0, 20)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in (0.002, 0.007, 0.03):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    work(device, 1, 40)
            assert_identical(work(device, 0, 20), expected)
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize(
    "interrupted",
    [hrx.attention, lambda *x, **options: hrx.explain(hrx.attention, *x, **options)],
    ids=["call", "explain"],
)
def test_ctrl_c_anywhere_in_planning_leaves_no_trace(device, interrupted):
    """Interrupts at one Python call after another. Each scale is new, so each attempt plans."""
    q, k, v = torch.randn(3, 1, 2, 1, 16, device=device).half()
    expected = hrx.attention(q, k, v, scale=0.25)

    for point in itertools.count(1, 7):
        countdown = itertools.count(point, -1)

        def interrupt(frame, event, argument, countdown=countdown):
            # Python drops an exception that is raised while it closes a generator.
            if not frame.f_code.co_flags & inspect.CO_GENERATOR and next(countdown) == 1:
                raise KeyboardInterrupt

        scale = 0.25 + (point + 0.5 * (interrupted is hrx.attention)) * 1e-15  # one number in float32
        tracer = sys.gettrace()
        try:
            sys.settrace(interrupt)
            interrupted(q, k, v, scale=scale)
        except KeyboardInterrupt:
            sys.settrace(tracer)
            assert_identical(hrx.attention(q, k, v, scale=scale), expected)
        else:
            sys.settrace(tracer)
            break
    assert point > 50


@pytest.mark.parametrize("leaks", [False, True])
def test_the_soak_run_tells_a_leak(monkeypatch, leaks):
    kept = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # other tests share the GPU
    monkeypatch.setattr(soak, "attention", lambda *_, **__: leaks and kept.append(b"x" * (1 << 20)))
    monkeypatch.setattr(soak, "gated_delta_rule", lambda *_, **__: None)
    assert soak.run(200).flat != leaks
