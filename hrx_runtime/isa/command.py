"""`hrx isa`: registers, LDS, occupancy, the hot loop and estimated rates of each AMD kernel."""

import argparse
import json
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from .chips import chips
from .figures import Figures, HotLoop, built_architectures, read_figures, register_files
from .paths import KEY_READERS, dense_path, paths

MIX_HEADINGS = {
    "wmma": "WMMA",
    "vector": "VALU",
    "transcendental": "trans",
    "lds": "ds",
    "global": "global",
    "scalar": "SALU",
    "wait": "waits",
}
HEADINGS = [
    "kernel",
    "VGPR",
    "SGPR",
    "LDS",
    "scratch",
    "spills",
    "groups",
    "waves",
    *MIX_HEADINGS.values(),
    "share",
    "issue",
    "LDS-time",
]
ESTIMATES = {
    "tflops": ("est. TFLOP/s", ".1f"),
    "over_dense": ("of dense", ".2f"),
    "issue_over_bytes": ("issue/bytes", ".2f"),
    "lds_over_bytes": ("LDS/bytes", ".2f"),
}
PATH_HEADINGS = ["path", "share", "issue", "LDS-time", *(heading for heading, _ in ESTIMATES.values())]
LEGEND = f"""\
Static estimates from the compiled code, not timings. LDS and scratch are in bytes.
groups, waves: resident on a WGP and on a SIMD; as a pair, with the large and with the small register file.
WMMA to waits: instructions in one iteration of the hot loop.
issue, LDS-time: its cycles of vector issue and of LDS. share: WMMA's cycles over the larger of the two.
est. TFLOP/s: an estimate for a long prefill; docs/gfx11.md gives its error.
of dense: that rate over the rate with a dense 16-bit cache.
repacked: copied to dense 16-bit rows first; the rate includes the copy, at {KEY_READERS} query rows a key.
issue/bytes, LDS/bytes: decode's cycles over the time that its K and V take from memory."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="part of a kernel's name (default: all)")
    parser.add_argument(
        "--arch", action="append", help="such as gfx1100; may be repeated (default: all that are built)"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--instructions", action="store_true", help="also count the hot loop's instructions by name"
    )
    form.add_argument("--json", action="store_true", help="print JSON in place of the tables")


def run(args: argparse.Namespace) -> int:
    selected = _select(args.arch, args.kernels)
    reports = {architecture: _report(architecture, kernels) for architecture, kernels in selected.items()}
    if args.json:
        print(json.dumps(reports, indent=1))
        return 0
    for architecture, kernels in selected.items():
        print(architecture)
        rows = [HEADINGS, *(_row(name, figures, architecture) for name, figures in kernels.items())]
        for (name, *_), line in zip(rows, _aligned(rows), strict=True):
            print(line)
            if args.instructions and name in kernels and (loop := kernels[name].hot_loop):
                print(_describe(loop))
        print()
        _print_paths(architecture, reports[architecture])
    print(LEGEND)
    return 0


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    """Padded by hand: a terminal narrower than the table must not cut a figure short."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield " ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])


def _print_paths(architecture: str, report: dict[str, Any]) -> None:
    rows = [
        _path_row(f"{kernel.removeprefix('attention_')}: {name}", path)
        for kernel, figures in report.items()
        for name, path in figures["paths"].items()
    ]
    if rows:
        estimated = "/".join(chips(architecture))
        print(f"attention's paths on {architecture}" + (estimated and f", with estimates for {estimated}"))
        print(*_aligned([PATH_HEADINGS, *rows]), "", sep="\n")


def _path_row(name: str, path: dict[str, Any]) -> list[str]:
    estimates = (
        "/".join(format(chip[key], form) for chip in path["estimates"].values() if key in chip) or "-"
        for key, (_, form) in ESTIMATES.items()
    )
    cycles = (f"{path[key]:.0f}" for key in ("issue_cycles", "lds_cycles"))
    return [name, f"{path['wmma_share']:.1%}", *cycles, *estimates]


def _select(architectures: list[str] | None, parts: list[str]) -> dict[str, dict[str, Figures]]:
    built = built_architectures()
    if not built:
        raise ValueError(
            "this install has no AMD kernels; install a wheel, or build with HRX_GFX11_ARCHS=all"
        )
    selected = {}
    for architecture in architectures or built:
        if architecture not in built:
            raise ValueError(f"--arch is {architecture!r}; one of {', '.join(built)} is wanted")
        kernels = read_figures(architecture)
        for part in parts:
            if not any(part in name for name in kernels):
                raise ValueError(f"no kernel has {part!r} in its name; `hrx isa` lists them all")
        selected[architecture] = {
            name: figures for name, figures in kernels.items() if any(part in name for part in parts or [""])
        }
    return selected


def _report(architecture: str, selected: dict[str, Figures]) -> dict[str, Any]:
    kernels = read_figures(architecture)  # a repacked path runs a kernel that may not be selected
    report = {}
    for name, figures in selected.items():
        occupancy = {file: figures.occupancy(file)._asdict() for file in register_files(architecture)}
        report[name] = asdict(figures) | {"occupancy": occupancy, "paths": {}}
        for way, path in paths(name, kernels).items():
            estimates = {}
            for chip_name, chip in chips(architecture).items():
                own = estimates[chip_name] = path.estimates(chip)
                if "tflops" in own:
                    own["over_dense"] = (
                        own["tflops"] / dense_path(path.kernel, kernels).estimates(chip)["tflops"]
                    )
            report[name]["paths"][way] = {
                "issue_cycles": path.issue_cycles,
                "lds_cycles": path.lds_cycles,
                "wmma_share": path.wmma_share,
                "estimates": estimates,
            }
    return report


def _row(name: str, figures: Figures, architecture: str) -> list[str]:
    spills = figures.vgpr_spills + figures.sgpr_spills
    resources = figures.vgprs, figures.sgprs, figures.lds_bytes, figures.scratch_bytes, spills
    occupancies = [figures.occupancy(file) for file in register_files(architecture)]
    loop = figures.hot_loop
    return [
        name,
        *map(str, resources),
        *("/".join(f"{count:g}" for count in counts) for counts in zip(*occupancies, strict=True)),
        *(str(loop.mix[kind]) if loop else "-" for kind in MIX_HEADINGS),
        f"{loop.wmma_share:.1%}" if loop and loop.wmma_share else "-",
        *(map(str, (loop.issue_cycles, loop.lds_cycles)) if loop else "--"),
    ]


def _describe(loop: HotLoop) -> str:
    lines = [", ".join(f"{name}*{count}" for name, count in loop.instructions.items())]
    if loop.mix["wmma"]:
        lines.append(
            f"WMMAs that issue with loads in flight: {loop.wmmas_over_lds_loads} from LDS, "
            f"{loop.wmmas_over_global_loads} from global memory"
        )
    if loop.side_paths:
        lines.append(f"not counted: {', '.join(loop.side_paths)}")
    return "\n".join(
        textwrap.fill(line, 110, initial_indent="    ", subsequent_indent="      ") for line in lines
    )
