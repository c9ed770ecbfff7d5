"""Python imports this as it starts, in each process of a program under `hrx run`.

It imports neither torch nor NumPy, since programs such as ComfyUI set variables that those read as they load.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent


class AfterTorch:
    """A finder that adds a last step to the import of torch."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_enable(module: Any) -> None:
                load(module)
                sys.meta_path.remove(self)
                importlib.import_module("hrx_runtime.run.process").start()

            spec.loader.exec_module = load_and_enable
        return spec


def run_the_hidden_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec(
        __name__, [entry for entry in sys.path if Path(entry) != FOLDER]
    )
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


run_the_hidden_sitecustomize()
if importlib.util.find_spec("hrx_runtime"):  # the program may start the Python of another environment
    sys.meta_path.insert(0, AfterTorch())
    if not importlib.util.find_spec("flash_attn"):
        sys.path.append(str(FOLDER.with_name("stand_ins")))
