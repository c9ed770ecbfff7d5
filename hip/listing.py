"""Reads a kernel's static figures from the compiler's AMDGPU listing. docs/gfx11.md states the method."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

METADATA = {
    "vgprs": "vgpr_count",
    "sgprs": "sgpr_count",
    "vgpr_spills": "vgpr_spill_count",
    "sgpr_spills": "sgpr_spill_count",
    "lds_bytes": "group_segment_fixed_size",
    "scratch_bytes": "private_segment_fixed_size",
    "threads": "max_flat_workgroup_size",
}
# The first pattern that matches a mnemonic gives its kind.
KINDS = {
    "wmma": r"v_wmma_",
    "transcendental": r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_",
    "vector": r"v_",
    "lds": r"ds_",
    "global": r"(global|flat|buffer|scratch)_",
    "hint": r"s_(delay_alu|clause|waitcnt_depctr|wait_alu)",
    "wait": r"s_wait(cnt$|_(load|ds|km)|cnt_vscnt)|s_barrier($|_wait)",
    "scalar": r"s_",
}
ISSUE_CYCLES = {"transcendental": 4, "vector": 1, "lds": 1, "global": 1}
# LDS gives 128 bytes a clock to four SIMDs, so one of them gets a word for each of its lanes in four cycles.
LDS_WORD_CYCLES = 4
COUNTERS = {
    "vmcnt": "global_load",
    "lgkmcnt": "ds_load",
    "s_wait_loadcnt": "global_load",
    "s_wait_dscnt": "ds_load",
}

# Names from HRX_SIDE_PATH. Attention's turn takes one way to its keys and one format; see docs/gfx11.md.
PLAIN_TURN = {"adjacent tile", "blocks", "q8_0"}
QUANTIZED_FORMATS = {"q8_0": {"blocks", "q8_0"}, "q4_0": {"blocks", "q4_0"}, "fp8": {"fp8"}}
# What a turn may do besides, and the side paths that this lies within.
EXTRAS = {
    "sighted keys": set(),
    "scan": set(),
    "mask scan": {"scan"},
    "summary": set(),
    "scale and bias": set(),
    "mask": set(),
}

LABEL = re.compile(r"(?:\.LBB0_|; %bb\.)(\d+):")
TARGET = re.compile(r"\.LBB0_(\d+)")
IN_LOOP = re.compile(r"in Loop: Header=BB0_(\d+)")
PARENT_LOOP = re.compile(r"Parent Loop BB0_(\d+)")
SET_FLAG = re.compile(r"s_mov_b32 (s\d+), (0|-1)$")
TEST_FLAG = re.compile(r"s_and(_not1)?_b32 vcc_lo, exec_lo, (s\d+)$")
SCALAR_RESULT = re.compile(r"(?!s_cmp|s_bitcmp)\w+ (?:v\S+, )?(?:s\[?(\d+)(?::(\d+))?|vcc_lo)")

Flags = frozenset[tuple[str, bool]]
"""The scalar registers that are known to be all ones, or zero."""


@dataclass
class Block:
    name: str
    loop: str | None = None
    """The header of the innermost loop that it lies in."""
    instructions: list[str] = field(default_factory=list)
    side_paths: set[str] = field(default_factory=set)
    """The names that HRX_SIDE_PATH gave it."""
    successors: list[str] = field(default_factory=list)


def mnemonic(instruction: str) -> str:
    """A dual-issue pair goes by its first half."""
    return instruction.partition(" ")[0].removesuffix("_e32").removesuffix("_e64")


@cache
def kind_of(name: str) -> str:
    return next(kind for kind, pattern in KINDS.items() if re.match(pattern, name))


def count_kinds(instructions: list[str]) -> Counter[str]:
    return Counter(kind_of(mnemonic(instruction)) for instruction in instructions)


def read_blocks(listing: str) -> tuple[dict[str, Block], dict[str, set[str]]]:
    """The basic blocks in order, and for each loop's header those of the loops around it."""
    blocks: list[Block] = []
    outer: dict[str, set[str]] = {}
    for line in listing[listing.index("; %bb.0:") : listing.index(".Lfunc_end0:")].splitlines():
        code, _, comment = line.strip().partition(";")
        if label := LABEL.match(line):
            blocks.append(Block(label[1]))
        elif code and not code.startswith("."):
            blocks[-1].instructions.append(code.rstrip())
            blocks[-1].successors += TARGET.findall(code)
        block = blocks[-1]
        if loop := IN_LOOP.search(comment):
            block.loop = loop[1]
        elif loop := PARENT_LOOP.search(comment):
            outer.setdefault(block.name, set()).add(loop[1])
        elif "Loop Header:" in comment:
            block.loop = block.name
            outer.setdefault(block.name, set())
        elif "side path: " in comment:
            block.side_paths.add(comment.partition("side path: ")[2])
    for block, following in pairwise(blocks):
        if not "".join(block.instructions[-1:]).startswith(("s_branch", "s_setpc", "s_endpgm")):
            block.successors.append(following.name)
    return {block.name: block for block in blocks}, outer


def lds_words(instruction: str) -> int:
    """That it moves for each lane. Less than a word takes a word's time, and so does an exchange."""
    name = mnemonic(instruction)
    if kind_of(name) != "lds":
        return 0
    bits = re.search(r"_[buif](\d+)", name)
    return max(int(bits[1]) // 32 if bits else 1, 1) * (2 if "2addr" in name else 1)


def branches(block: Block, known: Flags) -> list[tuple[str, Flags]]:
    """Where a block can lead, and what is known there.

    The compiler turns a choice into a row of branches, with flags that let only one of them run. A way that
    ignored the flags would pay for them all.
    """
    flags, onward, lanes_change = dict(known), [], False
    for instruction in block.instructions:
        name = mnemonic(instruction)
        if target := TARGET.search(instruction):
            nonzero = flags.get("vcc") if "_vcc" in name else None
            nonzero = True if "_exec" in name and not lanes_change else nonzero
            taken = name == "s_branch" or (None if nonzero is None else nonzero == name.endswith("nz"))
            if taken is not False:
                onward.append(target[1])
            if taken:
                break
        elif flag := SET_FLAG.match(instruction):
            flags[flag[1]] = flag[2] == "-1"
        elif (test := TEST_FLAG.match(instruction)) and test[2] in flags:
            flags["vcc"] = flags.pop(test[2]) != bool(test[1])  # forgotten, so that ways join again
        elif result := SCALAR_RESULT.match(instruction):
            registers = range(int(result[1]), int(result[2] or result[1]) + 1) if result[1] else ()
            for register in [f"s{number}" for number in registers] or ["vcc"]:
                flags.pop(register, None)
        lanes_change |= "saveexec" in name or "cmpx" in name or instruction.startswith(f"{name} exec")
    else:
        onward += block.successors[sum(".LBB0_" in line for line in block.instructions) :]
    flags.pop("vcc", None)
    return [(name, frozenset(flags.items())) for name in onward]


class Way(NamedTuple):
    """Ordered so that the greatest takes the most side paths, and then costs the most."""

    side_paths: int = 0
    issue_cycles: int = 0
    length: int = 0
    blocks: tuple[str, ...] = ()


class Loop:
    def __init__(self, body: dict[str, Block], header: str, wmma_cycles: int) -> None:
        self.body, self.header = body, header
        self.side_paths = {name for block in body.values() for name in block.side_paths}
        cycles = ISSUE_CYCLES | {"wmma": wmma_cycles}
        self.issue_cycles = {
            name: sum(cycles.get(kind, 0) * n for kind, n in count_kinds(block.instructions).items())
            for name, block in body.items()
        }
        self.branches = cache(lambda name, known: branches(body[name], known))

    def costliest_way(self, side_paths: set[str]) -> Way:
        """Once round, through these side paths and no others."""
        entered: set[str] = set()

        @cache
        def way_from(name: str, known: Flags) -> Way | None:
            block = self.body[name]
            if not block.side_paths <= side_paths:
                return None
            entered.add(name)  # so an inner loop is not gone round
            onward = [
                Way() if after == self.header else way_from(after, flags)
                for after, flags in self.branches(name, known)
                if after == self.header or (after in self.body and after not in entered)
            ]
            entered.remove(name)
            best = max(filter(None, onward), default=None)
            return best and Way(
                best.side_paths + len(block.side_paths),
                best.issue_cycles + self.issue_cycles[name],
                best.length + len(block.instructions),
                (name, *best.blocks),
            )

        return way_from(self.header, frozenset()) or Way()

    def instructions(self, way: Way) -> list[str]:
        lines = (line for name in way.blocks for line in self.body[name].instructions)
        return [line for line in lines if kind_of(mnemonic(line)) != "hint"]

    def cycles(self, side_paths: set[str]) -> tuple[int, int]:
        """Of vector issue and of LDS."""
        way = self.costliest_way(side_paths)
        return way.issue_cycles, LDS_WORD_CYCLES * sum(map(lds_words, self.instructions(way)))


def attention_cycles(loop: Loop) -> dict[str, Any]:
    """A turn's cycles in each cache format, for adjacent and scattered keys, and what each extra adds."""
    if "adjacent tile" not in loop.side_paths:
        return {"turns": {}, "extras": {}}
    formats = QUANTIZED_FORMATS if "blocks" in loop.side_paths else {"16-bit": set()}
    paged = {"adjacent tile", "own page"} if "own page" in loop.side_paths else {"scattered tile"}
    turns = {
        name: {"adjacent": loop.cycles(own | {"adjacent tile"}), "scattered": loop.cycles(own | paged)}
        for name, own in formats.items()
    }
    extras = {}
    for name, around in EXTRAS.items():
        without, with_it = loop.cycles(PLAIN_TURN | around), loop.cycles(PLAIN_TURN | around | {name})
        extras[name] = with_it[0] - without[0], with_it[1] - without[1]
    return {"turns": turns, "extras": extras}


def loads_left(instruction: str) -> dict[str, int]:
    """How many loads of each kind a wait leaves in flight."""
    name, _, operand = instruction.partition(" ")
    if name == "s_waitcnt":
        counts = re.findall(r"(\w+)\((\d+)\)", instruction)
        return {COUNTERS[counter]: int(left) for counter, left in counts if counter in COUNTERS}
    if name == "s_wait_loadcnt_dscnt":
        return dict(zip(("global_load", "ds_load"), divmod(int(operand, 0), 256), strict=True))
    return {COUNTERS[name]: int(operand, 0)} if name in COUNTERS else {}


def count_overlapped(turn: list[str], load: str) -> int:
    """How many of a turn's WMMAs issue while a `load` has not been waited for."""
    pending = 0
    for _ in range(2):  # the first turn leaves loads in flight for the second
        overlapped = 0
        for instruction in turn:
            if instruction.startswith(load):
                pending += 1
            pending = min(pending, loads_left(instruction).get(load, pending))
            overlapped += pending > 0 and instruction.startswith("v_wmma_")
    return overlapped


def hot_loop(listing: str, wmma_cycles: int) -> dict[str, Any] | None:
    """The loop that holds the most WMMAs itself or, without any, the most vector instructions."""
    blocks, outer = read_blocks(listing)
    own: dict[str, Counter[str]] = {header: Counter() for header in outer}
    for block in blocks.values():
        if block.loop and block.side_paths <= PLAIN_TURN:
            own[block.loop] += count_kinds(block.instructions)
    if not own:
        return None
    header = max(own, key=lambda header: (own[header]["wmma"], own[header]["vector"]))
    body = {
        name: block
        for name, block in blocks.items()
        if block.loop and header in (block.loop, *outer[block.loop])
    }
    loop = Loop(body, header, wmma_cycles)
    turn = loop.instructions(loop.costliest_way(PLAIN_TURN))
    mix = count_kinds(turn)
    issue_cycles, lds_cycles = loop.cycles(PLAIN_TURN)
    return {
        "mix": {kind: mix[kind] for kind in KINDS if kind != "hint"},
        "wmma_cycles": mix["wmma"] * wmma_cycles,
        "issue_cycles": issue_cycles,
        "lds_cycles": lds_cycles,
        "wmma_share": round(mix["wmma"] * wmma_cycles / max(issue_cycles, lds_cycles, 1), 4),
        "wmmas_over_lds_loads": count_overlapped(turn, "ds_load"),
        "wmmas_over_global_loads": count_overlapped(turn, "global_load"),
        "instructions": dict(Counter(map(mnemonic, turn)).most_common()),
        "side_paths": sorted(loop.side_paths - PLAIN_TURN),
        **attention_cycles(loop),
    }


def read_figures(listing: str, architecture: str) -> dict[str, Any]:
    metadata = listing[listing.index(".amdgpu_metadata") :]
    figures: dict[str, Any] = {
        name: int(re.findall(rf"^ +\.{key}: +(\d+)$", metadata, re.MULTILINE)[0])
        for name, key in METADATA.items()
    }
    return figures | {"hot_loop": hot_loop(listing, 16 if architecture.startswith("gfx12") else 32)}
