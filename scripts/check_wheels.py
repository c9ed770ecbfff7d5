"""Fails if a wheel lacks a tracked file of the package or a kernel for an AMD target, or needs the build.

The backend leaves some files out without a word, such as those in any folder named `*.dist-info`.
"""

import json
import runpy
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).resolve().parents[1]
BUILD_FOLDER = ROOT / "build/wheels"
ALL_AMD = runpy.run_path(str(ROOT / "hip/choose_targets.py"))["ALL_AMD"]
KERNELS = "hrx_runtime/kernels"


def wanted_files(wheel: Path, table: dict[str, dict[str, object]]) -> Iterator[str]:
    yield from subprocess.check_output(["git", "ls-files", "hrx_runtime"], cwd=ROOT, text=True).splitlines()
    *_, python, _, system = wheel.stem.split("-")
    if system == "win_amd64":
        yield from (f"hrx_runtime/_native.{python}-win_amd64.pyd", f"{KERNELS}/simulator.dll")
    else:
        yield from (
            f"hrx_runtime/_native.cpython-{python[2:]}-x86_64-linux-gnu.so",
            f"{KERNELS}/simulator.so",
        )
    for name in (name for name, row in table.items() if "gfx11" in row):
        yield from (f"{KERNELS}/{target}/{name}.{kind}" for target in ALL_AMD for kind in ("hsaco", "json"))


def check(wheel: Path) -> None:
    with ZipFile(wheel) as archive:
        table = json.loads(archive.read(f"{KERNELS}/instances.json"))
        missing = sorted(set(wanted_files(wheel, table)) - set(archive.namelist()))
        if missing:
            sys.exit(f"{wheel.name} lacks {len(missing)} files: {', '.join(missing[:10])}")
        for name in archive.namelist():
            if name.endswith(".so") and bytes(BUILD_FOLDER) in archive.read(name):
                sys.exit(f"{name} of {wheel.name} names {BUILD_FOLDER}, and may look for libraries there")


if __name__ == "__main__":
    for wheel in sys.argv[1:]:
        check(Path(wheel))
