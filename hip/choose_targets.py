"""Resolves `native` and `all` in HRX_GFX11_ARCHS and HRX_CUDA_ARCHS. CMake runs it, and reads its JSON."""

import argparse
import json
import runpy
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

# Run as files, since the package cannot be imported before it is built.
PACKAGE = Path(__file__).resolve().parents[1] / "hrx_runtime"
GENERIC_TARGETS = runpy.run_path(str(PACKAGE / "dispatch/architectures.py"))["GENERIC_TARGETS"]
find_radeons = runpy.run_path(str(PACKAGE / "selftest/radeons.py"))["find_radeons"]

ALL_AMD = ("gfx1100", "gfx1151", "gfx11-generic", "gfx12-generic")
ALL_NVIDIA = ("80", "90")


def amd_targets_here() -> list[str]:
    """A card gets the images that it would take from a build of all, since those are the tested ones."""
    cards = {radeon.architecture for radeon in find_radeons()} & set(GENERIC_TARGETS)
    return sorted({card if card in ALL_AMD else GENERIC_TARGETS[card] for card in cards})


def nvidia_targets_here() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    if answer.returncode:  # it is installed, and has no driver or no card
        return []
    cards = [int(line.replace(".", "")) for line in answer.stdout.split() if line[0].isdecimal()]
    usable = ([target for target in ALL_NVIDIA if int(target) <= card] for card in cards)
    return sorted({targets[-1] for targets in usable if targets})


def choose(amd: str, nvidia: str, has_nvcc: bool) -> tuple[str, str]:
    """`native` is for the cards of this machine, or for all if it has none that can be built for."""
    amd_here: Sequence[str] = amd_targets_here()
    nvidia_here: Sequence[str] = nvidia_targets_here() if has_nvcc else []
    if not amd_here and not nvidia_here:
        amd_here, nvidia_here = ALL_AMD, ALL_NVIDIA
    amd = {"native": ";".join(amd_here), "all": ";".join(ALL_AMD)}.get(amd, amd)
    nvidia = {"native": ",".join(nvidia_here), "all": ",".join(ALL_NVIDIA)}.get(nvidia, nvidia)
    known = sorted({*GENERIC_TARGETS, *GENERIC_TARGETS.values()})
    if unknown := [target for target in amd.split(";") if target and target not in known]:
        raise SystemExit(
            f"HRX_GFX11_ARCHS has {unknown[0]!r}; native, all, or some of {';'.join(known)} is wanted"
        )
    return amd, nvidia if has_nvcc else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--amd", "--nvidia"):
        parser.add_argument(option, required=True)
    parser.add_argument("--has-nvcc", action="store_true")
    args = parser.parse_args()
    print(json.dumps(choose(args.amd, args.nvidia, args.has_nvcc)))


if __name__ == "__main__":
    main()
