"""Starts a program under a Python with a `._pth` file, such as ComfyUI's portable one for Windows.

That Python ignores PYTHONPATH, and so would never import the `sitecustomize` beside this file.
"""

import runpy
import sys
from pathlib import Path

runpy.run_path(str(Path(__file__).with_name("sitecustomize.py")))
del sys.argv[0]
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
