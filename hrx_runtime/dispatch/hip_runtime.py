"""Finds the HIP runtime that the caller's arrays belong to, and says what to do if it sees no card."""

import importlib
import importlib.util
import os
import platform
import sys
from pathlib import Path

from .. import _native

LINUX_NODE = Path("/dev/kfd")
WSL_NODE = Path("/dev/dxg")

if sys.platform == "win32":
    # The display driver installs these. Its plain amdhip64.dll is ROCm 5's.
    NAMES = ("amdhip64_7.dll", "amdhip64_6.dll")
    INSTALL_ADVICE = "Install AMD's ROCm build of torch, which brings the runtime."
else:
    # The bare name comes only with a development package.
    NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
    INSTALL_ADVICE = "Install ROCm 6 or later, and put its lib folder on LD_LIBRARY_PATH."


def _loaded_copies() -> list[Path]:
    paths = (Path(os.fsdecode(path)) for path in _native.loaded_libraries())
    return [path for path in paths if path.name.lower().removeprefix("lib").startswith("amdhip64")]


def _load_from_wheels() -> None:
    """As the torch that comes with AMD's `rocm` wheels does. The runtime needs the first to be loaded."""
    try:
        importlib.import_module("rocm_sdk").initialize_process(preload_shortnames=["amd_comgr", "amdhip64"])
    except (ImportError, OSError) as error:
        raise RuntimeError(f"the rocm package is installed, but its runtime does not load: {error}") from None


def _torchs_among(copies: list[Path]) -> list[Path]:
    """Programs on Windows load the display driver's copy to identify the card. No array belongs to that."""
    if sys.platform != "win32" or "rocm_sdk" not in sys.modules:
        return []
    (packaged,) = sys.modules["rocm_sdk"].find_libraries("amdhip64")
    return [copy for copy in copies if copy.samefile(packaged)]


def open_runtime() -> _native.Library:
    """The copy that is loaded already, or else that of AMD's wheels, or else the system's.

    A stream or an address means something only to the copy that made it. An array does not say which that
    was, so a second copy is refused.
    """
    if not _loaded_copies() and importlib.util.find_spec("rocm_sdk"):
        _load_from_wheels()
    copies = _loaded_copies()
    if len(copies) > 1:
        copies = _torchs_among(copies) or copies
    if len(copies) > 1:
        raise RuntimeError(
            f"two HIP runtimes are loaded, {copies[0]} and {copies[1]}. Import only one of torch and CuPy, "
            "or install builds for the same ROCm."
        )
    return _native.Library([str(copy) for copy in copies] or NAMES, INSTALL_ADVICE)


def system_name() -> str:
    """As `platform.system`, but "WSL" for Linux inside Windows, which reaches the card in its own way."""
    is_wsl = platform.system() == "Linux" and "microsoft" in platform.release().lower()
    return "WSL" if is_wsl else platform.system()


def driver_advice() -> str:
    """HIP reports no device for any of these faults, and does not say why."""
    if system_name() == "Windows":
        return " Check that AMD's current display driver is installed."
    if system_name() == "WSL":
        if not WSL_NODE.exists():
            return (
                f" There is no {WSL_NODE}: use WSL 2 and AMD's current Windows driver, or start the "
                f"container with `--device {WSL_NODE}`."
            )
        return (
            " Under WSL, ROCm reaches the card through AMD's librocdxg: install that, and before ROCm 7.13 "
            "set HSA_ENABLE_DXG_DETECTION=1."
        )
    if not LINUX_NODE.exists():
        return (
            f" There is no {LINUX_NODE}: load the amdgpu driver, or start the container with "
            f"`--device {LINUX_NODE} --device /dev/dri`."
        )
    if not os.access(LINUX_NODE, os.R_OK | os.W_OK):
        return (
            f" This user may not open {LINUX_NODE}: run `sudo usermod -aG render,video $USER`, "
            "then log in again."
        )
    return ""
