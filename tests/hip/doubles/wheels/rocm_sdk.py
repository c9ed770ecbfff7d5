"""As much of AMD's `rocm` wheel as the launcher uses. HIP_DOUBLE_PACKAGED names its runtime."""

import ctypes
import os
from pathlib import Path


def find_libraries(name):
    assert name == "amdhip64"
    return [Path(os.environ["HIP_DOUBLE_PACKAGED"])]


def initialize_process(*, preload_shortnames):
    assert preload_shortnames == ["amd_comgr", "amdhip64"]
    ctypes.CDLL(os.environ["HIP_DOUBLE_PACKAGED"])
