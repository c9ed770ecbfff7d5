"""The HIP launcher, against a recording double of the runtime."""

import re
import shutil
import sys
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"
NAMES = ["amdhip64_6.dll", "amdhip64_7.dll"] if WINDOWS else ["libamdhip64.so.6", "libamdhip64.so.7"]
NORM = """
    import ctypes, cupy, numpy as np, hrx_runtime as hrx
    def norm():
        return hrx.l2_norm(cupy.asarray(np.full((1, 4), 3, np.float32)), eps=0).get().tolist()
"""
RIGHT = "assert norm() == [[0.5] * 4]"
LOAD = "ctypes.CDLL(r'{}')".format
SHOW_LIBRARIES = "print(*map(bytes.decode, hrx._native.loaded_libraries()))"


def copy_of(runtime, path):
    path.parent.mkdir(exist_ok=True)
    return shutil.copy(runtime, path)


@pytest.fixture
def packaged(card, runtime):
    """The runtime of AMD's wheels, in a folder whose name no code page holds."""
    path = copy_of(runtime, card.folder / "ψ 轮" / NAMES[1])
    card.environment["HIP_DOUBLE_PACKAGED"] = str(path)
    shutil.copy(Path(__file__).with_name("doubles") / "wheels" / "rocm_sdk.py", card.folder)
    return path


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
    assert [path.parts[-2:] for path in card.images()] == [("gfx1100", f"{name}.hsaco") for name in names]
    assert card.calls("hipModuleLaunchKernel") == [
        f"{step} stream={stream}" for stream in ("0", "7f0000001000") for step in steps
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
    assert [path.parent.name for path in card.images()] == [folder]


def test_a_second_card_gets_its_own_module_and_the_current_one_is_kept(card):
    card.python(NORM, RIGHT, "cupy.current.device = 1", RIGHT)
    assert card.calls("hipGetDevicePropertiesR0600") == ["0", "1"]
    assert len(card.calls("hipModuleLoadData")) == 2
    assert card.calls("hipSetDevice") == ["1", "0"] * 2


@pytest.mark.parametrize(
    ("failure", "message", "selected"),
    [
        ("hipGetDevicePropertiesR0600 100", "open GPU 1", []),
        ("hipSetDevice 101", "select the GPU", ["1"]),
        ("hipModuleLoadData 209", "row_norm.hsaco", ["1", "0"]),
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
        assert ctypes.CDLL(os.environ["HIP_DOUBLE_LIBRARY"]).hipGetLastError() == 0
        del os.environ["HIP_DOUBLE_FAIL"]
    """
    shown = card.python(NORM, attempt, RIGHT, fail=failure)
    assert shown.startswith("HIP could not")
    assert f"{message}: the double's error ({failure.split()[1]})" in shown
    assert "generic" not in shown
    assert card.calls("hipSetDevice")[: len(selected)] == selected


@pytest.mark.parametrize("architecture", ["gfx1102", "gfx1201"])
def test_a_runtime_that_refuses_a_generic_image(card, architecture):
    options = {"architecture": architecture, "fail": "hipModuleLoadData 209", "status": 1}
    shown = card.python(NORM, RIGHT, version="60342134", **options)
    assert "Generic images need ROCm 6.4 or later, and this is 6.3" in shown
    command = "scripts/build-wheels -D" if WINDOWS else "pip install . -C cmake.define."
    assert f"`{command}HRX_GFX11_ARCHS={architecture}`" in shown
    assert "need ROCm" not in card.python(NORM, RIGHT, version="60443484", **options)


@pytest.mark.parametrize("name", NAMES)
def test_the_runtime_is_found_under_its_versioned_name(card, runtime, name):
    copy = copy_of(runtime, card.folder / "lib" / name)
    card.search(copy.parent)
    assert str(copy) in card.python(NORM, RIGHT, SHOW_LIBRARIES)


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
    assert card.calls("hipModuleLoadData") == []


@pytest.mark.parametrize("too_old", [False, True])
def test_a_runtime_that_does_not_load_or_is_too_old(card, runtime, too_old):
    old = runtime.read_bytes().replace(b"PropertiesR0600", b"PropertiesR0000")
    (card.folder / runtime.name).write_bytes(old if too_old else b"")
    card.search(card.folder)
    subject = "hipGetDevicePropertiesR0600" if too_old else runtime.name
    advice = "Install AMD's ROCm build of torch" if WINDOWS else "Install ROCm 6 or later"
    assert re.search(f"RuntimeError: .*{subject}.*{advice}", card.python(NORM, RIGHT, status=1))


def test_the_array_librarys_own_runtime_is_used_and_two_are_refused(card, runtime):
    bundled = copy_of(runtime, card.folder / "amdhip64-copies" / NAMES[1])
    other = copy_of(runtime, bundled.with_name("other.dll"))
    assert str(runtime) not in card.python(NORM, LOAD(bundled), LOAD(other), RIGHT, SHOW_LIBRARIES)
    shown = card.python(NORM, LOAD(bundled), LOAD(runtime), RIGHT, status=1)
    assert f"two HIP runtimes are loaded, {bundled} and {runtime}. Import only one" in shown


def test_amds_wheels_come_before_the_system_and_after_a_loaded_runtime(card, runtime, packaged):
    shown = card.python(NORM, RIGHT, SHOW_LIBRARIES)
    assert (str(packaged) in shown, str(runtime) in shown) == (True, False)
    shown = card.python(NORM, LOAD(runtime), RIGHT, SHOW_LIBRARIES)
    assert (str(packaged) in shown, str(runtime) in shown) == (False, True)


def test_amds_wheels_without_their_runtime(card, packaged):
    packaged.unlink()
    assert "the rocm package is installed, but its runtime does not" in card.python(NORM, RIGHT, status=1)


def test_only_windows_passes_over_the_display_drivers_runtime(card, runtime, packaged):
    both = "import rocm_sdk", LOAD(runtime), LOAD(packaged)
    if not WINDOWS:
        assert "two HIP runtimes are loaded" in card.python(NORM, *both, RIGHT, status=1)
        return
    # Each copy has a current device of its own.
    card.python(NORM, *both, f"{LOAD(packaged)}.hipSetDevice(1)", RIGHT)
    assert card.calls("hipSetDevice") == ["1", *["0", "1"] * 2]


@pytest.mark.parametrize("contents", [None, b""])
def test_an_image_that_is_missing_or_empty(card, contents):
    if contents is not None:
        (card.folder / "copy.hsaco").write_bytes(contents)
    load = """
        from hrx_runtime.dispatch import operand, targets
        targets.driver_of(operand.Device(operand.Platform.ROCM, 0)).load("copy.hsaco", "copy", 32, 0, False)
    """
    assert "copy.hsaco is empty or cannot be read" in card.python(load, status=1)
    assert card.calls("hipModuleLoadData") == []
