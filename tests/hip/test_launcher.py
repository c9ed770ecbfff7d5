"""The HIP launcher, against a recording double of the runtime."""

import re
import shutil
from pathlib import Path

import pytest

NORM = """
    import ctypes, cupy, numpy as np, hrx_runtime as hrx
    def norm():
        return hrx.l2_norm(cupy.asarray(np.full((1, 4), 3, np.float32)), eps=0).get().tolist()
"""
RIGHT = "assert norm() == [[0.5] * 4]"


def test_launches_follow_the_plan_and_give_the_simulators_bits(card):
    shown = card.python("""
        import cupy, numpy as np, hrx_runtime as hrx
        k, v = np.random.default_rng(0).standard_normal((2, 1, 300, 1, 64)).astype(np.float16)
        arrays, options = (k[:, :1], k, v), {"kv_lens": [290]}
        on_card = [cupy.asarray(x) for x in arrays]
        for cupy.current.stream in (0, 0x7F00_0000_1000):
            out = hrx.attention(*on_card, **options)
            assert out.get().tobytes() == hrx.attention(*arrays, **options).tobytes()
        for step in hrx.explain(hrx.attention, *on_card, **options).steps:
            print(f"hrx_{step.kernel.name} grid={step.groups},1,1 block={step.kernel.threads},1,1 shared=0")
    """)
    steps = shown.splitlines()
    names = ["upload", "attention_decode_d64_float16", "attention_merge_splits"]
    assert card.calls("hipModuleGetFunction") == [f"hrx_{name}" for name in names]
    assert [Path(path).parts[-2:] for path in card.calls("hipModuleLoad")] == [
        ("gfx1100", f"{name}.hsaco") for name in names
    ]
    assert card.calls("hipModuleLaunchKernel") == [
        f"{step} stream={stream}" for stream in ("(nil)", "0x7f0000001000") for step in steps
    ]
    assert card.calls("hipSetDevice") == []


@pytest.mark.parametrize(
    ("architecture", "folder"),
    [
        ("gfx1151:xnack-", "gfx1151"),
        ("gfx1103:sramecc+:xnack-", "gfx11-generic"),
        ("gfx1201", "gfx12-generic"),
    ],
)
def test_feature_suffixes(card, architecture, folder):
    card.python(NORM, RIGHT, architecture=architecture)
    assert [Path(path).parent.name for path in card.calls("hipModuleLoad")] == [folder]


def test_a_second_card_gets_its_own_module_and_the_current_one_is_kept(card):
    card.python(NORM, RIGHT, "cupy.current.device = 1", RIGHT)
    assert card.calls("hipGetDevicePropertiesR0600") == ["0", "1"]
    assert len(card.calls("hipModuleLoad")) == 2
    assert card.calls("hipSetDevice") == ["1", "0"] * 2


@pytest.mark.parametrize(
    ("failure", "message", "selected"),
    [
        ("hipGetDevicePropertiesR0600 100", "open GPU 1", []),
        ("hipSetDevice 101", "select the GPU", ["1"]),
        ("hipModuleLoad 209", "row_norm.hsaco", ["1", "0"]),
        ("hipModuleGetFunction 500", "find row_norm", ["1", "0"]),
        ("hipModuleLaunchKernel 719", "launch row_norm", ["1", "0"] * 2),
    ],
)
def test_an_error_is_named_and_leaves_nothing_behind(card, failure, message, selected):
    attempt = """
        import os
        cupy.current.device = 1
        try:
            norm()
        except RuntimeError as error:
            print(error)
        assert ctypes.CDLL("libamdhip64.so").hipGetLastError() == 0
        del os.environ["HIP_DOUBLE_FAIL"]
    """
    shown = card.python(NORM, attempt, RIGHT, fail=failure)
    assert shown.startswith("HIP could not")
    assert f"{message}: the double's error ({failure.split()[1]})" in shown
    assert "generic" not in shown
    assert card.calls("hipSetDevice")[: len(selected)] == selected


@pytest.mark.parametrize("architecture", ["gfx1102", "gfx1201"])
def test_a_runtime_that_refuses_a_generic_image(card, architecture):
    options = {"architecture": architecture, "fail": "hipModuleLoad 209", "status": 1}
    shown = card.python(NORM, RIGHT, version="60342134", **options)
    assert "Generic images need ROCm 6.4 or later, and this is 6.3" in shown
    assert f"or reinstall with `pip install . -C cmake.define.HRX_GFX11_ARCHS={architecture}`" in shown
    assert "need ROCm" not in card.python(NORM, RIGHT, version="60443484", **options)


@pytest.mark.parametrize("name", ["libamdhip64.so.6", "libamdhip64.so.7"])
def test_the_runtime_is_found_under_its_versioned_name(card, runtime, name):
    shutil.copy(runtime, card.folder / name)
    card.environment["LD_LIBRARY_PATH"] = card.environment["LD_LIBRARY_PATH"].replace(
        str(runtime.parent), str(card.folder)
    )
    assert name in card.python(NORM, RIGHT, "print(open('/proc/self/maps').read())")


def test_the_planner_sees_the_card(card):
    card.python("""
        import cupy, numpy as np, hrx_runtime as hrx
        x = np.zeros((1, 1024, 8, 64), np.float16)  # 256 KiB of K and V in each head
        plans = [hrx.explain(hrx.attention, y, y, y) for y in (cupy.asarray(x), x)]
        assert (plans[0].target.compute_units, plans[0].target.l2_bytes) == (20, 2 << 20)
        assert [plan.steps[0].fields["heads_together"] for plan in plans] == [4, 8]
    """)


def test_an_unsupported_card(card):
    shown = card.python(NORM, RIGHT, architecture="gfx90a:sramecc+:xnack-", status=1)
    assert "UnsupportedError: no kernel is built for this GPU (gfx90a)" in shown
    assert "HIP_VISIBLE_DEVICES" in shown
    assert card.calls("hipModuleLoad") == []


@pytest.mark.parametrize("fault", ["file too short", "undefined symbol: hipGetDevicePropertiesR0600"])
def test_a_runtime_that_does_not_load_or_is_too_old(card, runtime, fault):
    old = runtime.read_bytes().replace(b"PropertiesR0600", b"PropertiesR0000")
    (card.folder / runtime.name).write_bytes(old if "symbol" in fault else b"")
    card.environment["LD_LIBRARY_PATH"] = f"{card.folder}:{card.environment['LD_LIBRARY_PATH']}"
    assert re.search(f"{fault}. .*Install ROCm 6 or later", card.python(NORM, RIGHT, status=1))


def test_the_array_librarys_own_runtime_is_used_and_two_are_refused(card, runtime):
    bundled = card.folder / "libamdhip64-copies" / "libamdhip64.so.7"
    bundled.parent.mkdir()
    shutil.copy(runtime, bundled)
    shutil.copy(runtime, bundled.with_name("other.so"))
    load = "ctypes.CDLL('{}')".format
    both = load(bundled), load(bundled.with_name("other.so"))
    assert str(runtime) not in card.python(NORM, *both, RIGHT, "print(open('/proc/self/maps').read())")
    shown = card.python(NORM, load(bundled), load(runtime), RIGHT, status=1)
    assert f"two HIP runtimes are loaded, {bundled} and {runtime}. Import only one" in shown
