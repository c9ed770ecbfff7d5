"""On Windows, HIP_DOUBLE_FOLDER stands for the system's folder, where the display driver puts its runtime."""

import os

if folder := os.environ.get("HIP_DOUBLE_FOLDER"):
    os.add_dll_directory(folder)
