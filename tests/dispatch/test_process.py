"""What happens to a process around a call: an interrupt, its exit, a fork."""

import inspect
import itertools
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest
import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, is_in_torch_dispatch_mode

import hrx_runtime as hrx


def explain(x):
    hrx.explain(hrx.copy, x)


def record(x):
    with hrx.Graph():
        hrx.copy(x + 1)


def record_nothing(_):
    with hrx.Graph():
        pass


def assert_in_no_mode(x):
    assert torch.equal(hrx.copy(x), x)
    assert _get_current_dispatch_mode_stack() == _get_current_function_mode_stack() == []
    assert not is_in_torch_dispatch_mode()


@pytest.mark.parametrize("mode", [explain, record])
def test_an_interrupt_at_each_python_call_leaves_no_mode_on(mode):
    x, tracer = torch.ones(2), sys.gettrace()
    mode(x)
    for point in itertools.count(1):
        countdown = itertools.count(point, -1)

        def interrupt(frame, *_, countdown=countdown):
            # Python drops an exception that is raised while it closes a generator.
            if not frame.f_code.co_flags & inspect.CO_GENERATOR and next(countdown) == 1:
                raise KeyboardInterrupt

        try:
            sys.settrace(interrupt)
            mode(x)
            break
        except KeyboardInterrupt:
            assert_in_no_mode(x)
        finally:
            sys.settrace(tracer)
    assert point > 30


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("mode", [explain, record_nothing])
def test_signals_in_a_loop_leave_no_mode_on(mode):
    x, previous = torch.ones(2), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for turn in range(1000):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + turn * 1e-7)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    mode(x)
                signal.signal(signal.SIGALRM, signal.default_int_handler)  # delivers one that is pending
            assert_in_no_mode(x)
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_torch_knows_that_a_recording_is_a_mode():
    with hrx.Graph():
        assert is_in_torch_dispatch_mode()
        assert len(_get_current_dispatch_mode_stack()) == len(_get_current_function_mode_stack()) == 1


BUSY_THREAD = """
    import os, signal, threading, numpy as np, hrx_runtime as hrx
    x, lengths = np.ones((1, 2, 1, 8), np.float32), np.array([2])
    def graph(function=None):
        with hrx.Graph() as recording:
            hrx.copy(x, out=x.copy())
            if function:
                recording.foreign(function)
        return recording.compile().run
    def keep_calling(call):
        started = threading.Event()
        def loop():
            while True:
                call()
                started.set()
        threading.Thread(target=loop, daemon=True).start()
        started.wait()
"""


def run_python(script):
    source = textwrap.dedent(BUSY_THREAD) + textwrap.dedent(script)
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", source], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "call",
    [
        "lambda: hrx.copy(x)",
        "lambda: hrx.attention(x, x, x, kv_lens=lengths, scale=np.random.rand())",
        "lambda x=np.ones(1 << 18): hrx.copy(x)",
        "graph(lambda: sum(range(10**4)))",
        "lambda x=__import__('torch').ones(8): hrx.copy(x)",
    ],
    ids=["short calls", "planning", "long calls", "a foreign node", "torch"],
)
def test_exit_while_daemon_threads_are_in_calls(call):
    run_python(f"""
        for _ in range(3):
            keep_calling({call})
        class SlowToGo:
            def __del__(self, wait=__import__("time").sleep):
                wait(0.1)  # hands the threads the GIL while the interpreter ends
        last = SlowToGo()
    """)


@pytest.mark.parametrize(("call", "threads", "forks"), [("lambda: hrx.copy(x)", 4, 150), ("graph()", 1, 5)])
def test_a_child_that_is_forked_during_another_threads_call_can_make_it(call, threads, forks):
    run_python(f"""
        for _ in range({threads}):
            keep_calling(call := {call})
        for _ in range({forks}):
            if os.fork() == 0:
                signal.alarm(60)
                call()
                os._exit(0)
        assert not any([os.wait()[1] for _ in range({forks})])
    """)
