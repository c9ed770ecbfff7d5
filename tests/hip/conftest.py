"""An AMD card made of test doubles. A process keeps its HIP runtime, so each run is a new process."""

import os
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import pytest

from hrx_runtime.dispatch import targets

DOUBLES = Path(__file__).with_name("doubles")
CSRC = Path(__file__).parents[2] / "csrc"


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    if sys.platform == "win32":
        return Path(os.environ["HIP_DOUBLE_LIBRARY"])  # scripts/test-wine builds it
    library = tmp_path_factory.mktemp("rocm") / "libamdhip64.so"
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", f"-I{CSRC}"]
    sources = DOUBLES / "hip_runtime.cpp", CSRC / "library.cpp"
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", library, "-ldl"], check=True)
    return library


class Card:
    def __init__(self, runtime, folder):
        self.folder, self.log = folder, folder / "calls.log"
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(DOUBLES), *sys.path]),
            "PYTHONIOENCODING": "utf-8",
            "HIP_DOUBLE_LIBRARY": str(runtime),
            "HIP_DOUBLE_LOG": str(self.log),
            "HIP_DOUBLE_SIMULATOR": str(targets.KERNEL_FOLDER / targets.SIMULATOR.images),
            "HIP_DOUBLE_ARCHITECTURE": "gfx1100",
            "HIP_DOUBLE_VERSION": "70226015",
        }
        self.search(runtime.parent)

    def search(self, folder):
        """Where the system looks for a library."""
        if sys.platform == "win32":
            self.environment["HIP_DOUBLE_FOLDER"] = str(folder)
        else:
            self.environment["LD_LIBRARY_PATH"] = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"

    def python(self, *scripts, status=0, **steering):
        """What the scripts print. `steering` sets the double's variables."""
        done = subprocess.run(
            [sys.executable, "-c", "\n".join(map(textwrap.dedent, scripts))],
            env=self.environment | {f"HIP_DOUBLE_{name.upper()}": value for name, value in steering.items()},
            cwd=self.folder,
            capture_output=True,
            encoding="utf-8",
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def hrx(self, command, *, setup="", **options):
        arguments = [*command.split(), "--library=cupy"]
        call = f"from hrx_runtime.cli import main; raise SystemExit(main({arguments}))"
        return self.python(setup, call, **options)

    def calls(self, function):
        """The arguments of each call of it."""
        lines = [line.partition(" ") for line in self.log.read_text().splitlines()]
        return [arguments for name, _, arguments in lines if name == function]

    def images(self):
        """The file of each code object that was loaded."""
        files = {zlib.adler32(path.read_bytes()): path for path in targets.KERNEL_FOLDER.glob("*/*.hsaco")}
        return [files[int(checksum)] for checksum in self.calls("hipModuleLoadData")]


@pytest.fixture
def card(runtime, tmp_path):
    return Card(runtime, tmp_path)
