"""Reads a kernel's static figures from the compiler's AMDGPU listing. docs/gfx11.md states the method."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any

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
COUNTERS = {
    "vmcnt": "global_load",
    "lgkmcnt": "ds_load",
    "s_wait_loadcnt": "global_load",
    "s_wait_dscnt": "ds_load",
}

LABEL = re.compile(r"(?:\.LBB0_|; %bb\.)(\d+):")
TARGET = re.compile(r"\.LBB0_(\d+)")
IN_LOOP = re.compile(r"in Loop: Header=BB0_(\d+)")
PARENT_LOOP = re.compile(r"Parent Loop BB0_(\d+)")


@dataclass
class Block:
    name: str
    loop: str | None = None
    """The header of the innermost loop that it lies in."""
    instructions: list[str] = field(default_factory=list)
    side_path: str | None = None
    """The name that HRX_SIDE_PATH gave it."""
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
            blocks[-1].instructions.append(code)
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
            block.side_path = comment.partition("side path: ")[2]
    for block, following in pairwise(blocks):
        if not "".join(block.instructions[-1:]).startswith(("s_branch", "s_setpc", "s_endpgm")):
            block.successors.append(following.name)
    return {block.name: block for block in blocks}, outer


def costliest_turn(body: dict[str, Block], header: str, cycles: dict[str, int]) -> list[str]:
    """The instructions of the costliest way once round a loop that enters no side path."""
    ways: dict[str, tuple[int, list[str]] | None] = {}

    def way_from(name: str) -> tuple[int, list[str]] | None:
        if name not in ways:
            ways[name] = None  # so an inner loop is not gone round
            block = body.get(name)
            if block and not block.side_path:
                onward = [(0, []) if after == header else way_from(after) for after in block.successors]
                if best := max(filter(None, onward), key=lambda way: (way[0], len(way[1])), default=None):
                    own = sum(cycles.get(kind, 0) * n for kind, n in count_kinds(block.instructions).items())
                    ways[name] = (own + best[0], block.instructions + best[1])
        return ways[name]

    way = way_from(header)
    return way[1] if way else []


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
        if block.loop and not block.side_path:
            own[block.loop] += count_kinds(block.instructions)
    if not own:
        return None
    header = max(own, key=lambda header: (own[header]["wmma"], own[header]["vector"]))
    body = {
        name: block
        for name, block in blocks.items()
        if block.loop and header in (block.loop, *outer[block.loop])
    }
    cycles = ISSUE_CYCLES | {"wmma": wmma_cycles}
    turn = [line for line in costliest_turn(body, header, cycles) if kind_of(mnemonic(line)) != "hint"]
    mix = count_kinds(turn)
    total = sum(mix[kind] * each for kind, each in cycles.items())
    return {
        "mix": {kind: mix[kind] for kind in KINDS if kind != "hint"},
        "wmma_share": round(mix["wmma"] * wmma_cycles / max(total, 1), 4),
        "wmmas_over_lds_loads": count_overlapped(turn, "ds_load"),
        "wmmas_over_global_loads": count_overlapped(turn, "global_load"),
        "instructions": dict(Counter(map(mnemonic, turn)).most_common()),
        "side_paths": sorted({block.side_path for block in body.values() if block.side_path}),
    }


def read_figures(listing: str, architecture: str) -> dict[str, Any]:
    metadata = listing[listing.index(".amdgpu_metadata") :]
    figures: dict[str, Any] = {
        name: int(re.findall(rf"^ +\.{key}: +(\d+)$", metadata, re.MULTILINE)[0])
        for name, key in METADATA.items()
    }
    return figures | {"hot_loop": hot_loop(listing, 16 if architecture.startswith("gfx12") else 32)}
