"""Turns the instance table into sources, and a source into one target's image. CMake runs each step.

The table lists every kernel that is built; the build, the dispatch registry and the tests all read it. Each
family's rows lie beside its kernels, in `instances.toml`.

An entry's numbers become the `Config` of its template. `gfx11` and `nvidia` override them for one target; the
simulator takes gfx11's. An entry with `elements` is built once for each, under `<name>_<element>`.
`resident_groups` caps NVIDIA's registers so that this many workgroups fit an SM. `overlaps_previous` is
explained in arch/nvidia_intrinsics.h. One with `hopper_only` is built for sm_90a alone.
`like` starts from an earlier entry; one whose name begins with `_` is only there for that.
"""

import argparse
import json
import re
import subprocess
import tomllib
from pathlib import Path
from typing import Any

from listing import read_figures

HIP_FOLDER = Path(__file__).resolve().parent
FAMILIES = ("gfx11", "nvidia")
ELEMENT_TYPES = {"float16": "Float16", "bfloat16": "BFloat16"}
WARNINGS = ["-Wall", "-Wextra"]
# Joining words into vectors of its own choice, clang copies loads that are in flight, and so waits for them.
AMD_FLAGS = ["-O3", "-fno-slp-vectorize", "-ffp-contract=off", "-nogpulib"]
# On gfx11 a dual-issue pair can read a register too early (llvm/llvm-project#220348), and clang 22 forms such
# pairs. Without any, no compiler can.
GFX11_FLAGS = ["-mllvm", "-amdgpu-enable-vopd=0"]


def read_instances() -> dict[str, dict[str, Any]]:
    """Kernel name to its header, template, element type and each family's constants."""
    instances = {}
    entries = tomllib.loads(
        "\n".join(path.read_text() for path in sorted(HIP_FOLDER.glob("*/instances.toml")))
    )
    for name, own in entries.items():
        base = entries[own["like"]] if "like" in own else {}
        shapes = {family: base.get(family, {}) | own.get(family, {}) for family in FAMILIES}
        entry = entries[name] = base | own | shapes
        if name.startswith("_"):
            continue
        shared = {key: value for key, value in entry.items() if isinstance(value, int)}
        families = ("nvidia",) if entry.get("hopper_only") else FAMILIES
        for element in entry.get("elements", [None]):
            instances[f"{name}_{element}" if element else name] = {
                "group": name,
                "header": entry["header"],
                "template": entry["template"],
                "element": element,
                **{family: shared | shapes[family] for family in families},
            }
    return instances


def instance_source(name: str, instance: dict[str, Any], family: str) -> str:
    constants = instance[family]
    lines = [f'#include "{instance["header"]}"', f"struct {name}_config {{"]
    if instance["element"]:
        lines.append(f"  using Element = hrx::{ELEMENT_TYPES[instance['element']]};")
    lines += [f"  static constexpr auto {key} = {json.dumps(value)};" for key, value in constants.items()]
    lines += [
        "};",
        f"using {name}_kernel = hrx::{instance['template']}<{name}_config>;",
        f"HRX_KERNEL(hrx_{name}, {name}_kernel, {constants.get('resident_groups', 1)})",
    ]
    return "\n".join(lines) + "\n"


def write_if_changed(path: Path, text: str) -> None:
    """An untouched file keeps its time stamp, so retuning one kernel rebuilds only that kernel."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def write_sources(args: argparse.Namespace) -> None:
    instances = read_instances()
    lists = ""
    for family, suffix in (("gfx11", "cpp"), ("nvidia", "cu")):
        names = [name for name, instance in instances.items() if family in instance]
        for name in names:
            write_if_changed(
                args.sources / f"{name}.{suffix}", instance_source(name, instances[name], family)
            )
        lists += f"set({family}_instances {' '.join(names)})\n"
    write_if_changed(args.sources / "instances.cmake", lists)
    write_if_changed(args.manifest, json.dumps(instances, indent=1))


def run(*command: str | Path) -> None:
    if status := subprocess.run(command, check=False).returncode:
        raise SystemExit(status)


def amd_tools(args: argparse.Namespace) -> tuple[list[str | Path], list[str | Path]]:
    """The compiler and the linker."""
    if args.clang:
        return [args.clang], [Path(args.clang).with_name("ld.lld")]
    import ziglang  # type: ignore[import-untyped]

    zig = Path(ziglang.__file__).with_name("zig")
    return [zig, "clang"], [zig, "ld.lld"]


def build_ir(args: argparse.Namespace) -> None:
    """Optimises a kernel once for a generation of AMD chips, and leaves the choice of chip open."""
    clang, _ = amd_tools(args)
    draft = args.work.with_suffix(".draft.ll")
    run(
        *clang, "-x", "hip", f"--offload-arch={args.arch}", "--offload-device-only", *AMD_FLAGS,
        "--no-gpu-bundle-output", "-nogpuinc", "-std=c++20", "-fno-strict-aliasing",
        "-Xclang", "-mcode-object-version=none",
        *WARNINGS, *(["-Werror"] if args.werror else []), f"-I{HIP_FOLDER}",
        "-Xclang", "-dependency-file", "-Xclang", args.work.with_suffix(".d"), "-Xclang", "-MT",
        "-Xclang", args.image, "-S", "-emit-llvm", args.source, "-o", draft,
    )  # fmt: skip
    args.image.write_text(re.sub(r' "target-(cpu|features)"="[^"]*"', "", draft.read_text()))


def build_gfx11(args: argparse.Namespace) -> None:
    """From IR to a listing, a code object, and beside that the figures that `hrx isa` shows."""
    clang, linker = amd_tools(args)
    listing, linkable = args.work.with_suffix(".s"), args.work.with_suffix(".o")
    # Generic targets exist only in code object v6; the named ones stay loadable on older ROCm.
    version = f"-mcode-object-version={6 if args.arch.endswith('generic') else 5}"
    clang += ["--target=amdgcn-amd-amdhsa", f"-mcpu={args.arch}", version]
    flags = AMD_FLAGS + (GFX11_FLAGS if args.arch.startswith("gfx11") else [])
    run(*clang, *flags, "-Xclang", "-disable-llvm-passes", "-S", args.source, "-o", listing)
    run(*clang, "-c", listing, "-o", linkable)
    run(*linker, "-shared", "--no-undefined", linkable, "-o", args.image)
    args.image.with_suffix(".json").write_text(json.dumps(read_figures(listing.read_text(), args.arch)))


def build_nvidia(args: argparse.Namespace) -> None:
    """Machine code for each of `--archs`, and PTX that the driver compiles for any later GPU."""
    archs = sorted(args.archs.split(","), key=int)
    targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    targets.append(f"-gencode=arch=compute_{archs[-1]},code=compute_{archs[-1]}")
    if "hopper_only = true" in args.source.read_text():
        targets = ["-gencode=arch=compute_90a,code=sm_90a"]
    args.work.mkdir(exist_ok=True)
    run(
        args.nvcc, "-fatbin", *targets, "-std=c++20", "-O3", "--fmad=false",
        *(["-Werror=all-warnings"] if args.werror else []),
        f"-I{HIP_FOLDER}", "--keep", "--keep-dir", args.work,
        "-MD", "-MF", args.work.with_suffix(".d"), "-MT", args.image, args.source, "-o", args.image,
    )  # fmt: skip
    ptx = max(args.work.glob("*.ptx"), key=lambda path: path.stat().st_mtime)
    (shared_bytes,) = re.findall(r"hrx_shared_bytes = (\d+);", ptx.read_text())
    args.image.with_suffix(".json").write_text(json.dumps({"shared_bytes": int(shared_bytes)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(required=True)
    sources, ir, gfx11, nvidia = (steps.add_parser(name) for name in ("sources", "ir", *FAMILIES))
    sources.set_defaults(step=write_sources)
    sources.add_argument("sources", type=Path)
    sources.add_argument("manifest", type=Path)
    for step, build, options in (
        (ir, build_ir, ("--clang", "--arch")),
        (gfx11, build_gfx11, ("--clang", "--arch")),
        (nvidia, build_nvidia, ("--nvcc", "--archs")),
    ):
        step.set_defaults(step=build)
        for path in ("source", "work", "image"):
            step.add_argument(path, type=Path)
        for option in options:
            step.add_argument(option, required=True)
        step.add_argument("--werror", action="store_true")
    args = parser.parse_args()
    args.step(args)


if __name__ == "__main__":
    main()
