"""The `hrx` command."""

import argparse
import importlib.util
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import __version__
from .isa import command as isa
from .run import command as run
from .selftest import libraries, machine
from .selftest import runner as selftest

DEFAULT_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
DEFAULT_PROMPT = "In one sentence, why is the sky blue?"


def _require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise ValueError(
            f"{' and '.join(missing)} must be installed for this; the [{extra}] extra brings them"
        )


def _bench(args: argparse.Namespace) -> bool:
    _require(
        "bench",
        "torch",
        "psutil",
        *(["matplotlib"] if args.chart else []),
        *(["peft"] if args.suite == "training" else []),
    )
    from .bench import runner

    if args.suite:
        if args.ids or args.json or args.chart:
            raise ValueError(
                f"--suite {args.suite} prints a table of its own, and takes no rows, --json or --chart"
            )
        return runner.run_suite(args.suite, args.memory)
    return runner.run(runner.select(args.ids, args.shared), args.json, args.replays, args.chart, args.memory)


def _demo(args: argparse.Namespace) -> bool:
    _require("demo", "torch", "transformers")
    from .demo import cache, generation, replay

    if cache.best_device() == "cpu" and (advice := machine.why_torch_misses_the_radeon()):
        print(f"hrx: running on the CPU simulator. {advice}", file=sys.stderr)
    if args.replay:
        return replay.run(args.replay, args.cache_dtype)
    models = [args.model] if args.model else DEFAULT_MODELS
    return generation.run(models, args.prompt, args.tokens, args.cache_dtype, args.save_qkv)


def _run(args: argparse.Namespace) -> NoReturn:
    raise SystemExit(run.run(args.program, args.is_module, args.simulator))


def _selftest(args: argparse.Namespace) -> bool:
    return selftest.run(args.words, args.library, args.report, quick=args.quick)


def _info(args: argparse.Namespace) -> bool:
    print(machine.describe(args.library))
    return True


def _isa(args: argparse.Namespace) -> bool:
    return isa.run(args) == 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _new_file(text: str) -> Path:
    """Refused before the work is done, not after."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file name in an existing folder")
    return path


def _picture_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".svg", ".png", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .svg, .png or .pdf")
    return _new_file(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hrx", description="Tools for the hrx_runtime kernels.")
    parser.add_argument("--version", action="version", version=f"hrx_runtime {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    program = commands.add_parser(
        "run",
        help="run a Python program with torch's attention on these kernels",
        usage="%(prog)s [-h] [--simulator] (SCRIPT | -m MODULE) [ARG ...]",
    )
    program.set_defaults(command=_run)
    program.add_argument(
        "--simulator", action="store_true", help="take CPU tensors too: right, but very slow"
    )
    program.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    program.add_argument("program", nargs=argparse.REMAINDER, help="its name, then its own arguments")

    demo = commands.add_parser(
        "demo", help="generate text with a pretrained model on these kernels, and check it"
    )
    demo.set_defaults(command=_demo)
    demo.add_argument("--model", help=f"a hub name or a folder (default: {', else '.join(DEFAULT_MODELS)})")
    demo.add_argument("--prompt", default=DEFAULT_PROMPT)
    demo.add_argument(
        "--tokens", type=_positive, default=40, help="the most to generate (default: %(default)s)"
    )
    demo.add_argument("--cache-dtype", choices=["float16", "bfloat16"], default="float16")
    source = demo.add_mutually_exclusive_group()
    source.add_argument(
        "--save-qkv", type=_new_file, metavar="FILE", help="also save every layer's q, k and v"
    )
    source.add_argument(
        "--replay", type=Path, metavar="FILE", help="check the kernels on saved q, k and v instead"
    )

    bench = commands.add_parser("bench", help="time the kernels beside their peers on this GPU")
    bench.set_defaults(command=_bench)
    bench.add_argument(
        "ids",
        nargs="*",
        metavar="ID",
        help="rows such as P1 D4, or sweep for the shapes beside them (default: the listed rows)",
    )
    bench.add_argument(
        "--shared",
        action="store_true",
        help="time every row on the kernels that all cards share, as a Radeon does",
    )
    bench.add_argument("--json", type=_new_file, metavar="FILE", help="also write the results here")
    bench.add_argument(
        "--chart", type=_picture_file, metavar="FILE", help="also draw them, as .svg, .png or .pdf"
    )
    bench.add_argument(
        "--suite",
        choices=["host", "models", "training", "soak"],
        help="instead of rows: the host's cost, whole layers, LoRA steps, or memory over 100,000 calls",
    )
    bench.add_argument(
        "--memory",
        type=_positive,
        metavar="GIB",
        help="the most to allocate (default: 14 on an AMD card, else all)",
    )
    bench.add_argument("--replays", type=_positive, default=25, help="for each median (default: %(default)s)")

    check = commands.add_parser("selftest", help="check every kernel on this GPU, time a few, write a report")
    check.set_defaults(command=_selftest)
    check.add_argument(
        "words", nargs="*", metavar="WORD", help="only the checks with all these in their names"
    )
    check.add_argument("--quick", action="store_true", help="small shapes, as on the simulator")
    check.add_argument(
        "--report", type=_new_file, default="hrx-selftest.txt", metavar="FILE", help="(default: %(default)s)"
    )
    info = commands.add_parser("info", help="show what was built, and what was found on this machine")
    info.set_defaults(command=_info)
    for command in (check, info):
        command.add_argument(
            "--library",
            choices=libraries.LIBRARIES,
            help="whose arrays to use; numpy's run on the simulator (default: the first of these that works)",
        )

    figures = commands.add_parser("isa", help="show each AMD kernel's registers, occupancy and hot loop")
    figures.set_defaults(command=_isa)
    isa.add_arguments(figures)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 if a check failed and 2 if the command could not run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows writes to a pipe or a file in a code page, which may lack a path's or a model's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _parser().parse_args(argv)
    try:
        return 0 if args.command(args) else 1
    except (ValueError, OSError) as error:
        print(f"hrx: {error}", file=sys.stderr)
        return 2
