"""An AMD listing as a graph of instructions, each with the registers that it reads and writes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache
from heapq import heappop, heappush

from listing import TARGET, kind_of, mnemonic, read_blocks

REGISTER = re.compile(r"\b([vs])(?:(\d+)\b|\[(\d+):(\d+)\])|\b(vcc)")
NO_RESULT = re.compile(r"\w+_store|v_cmpx|s_(cmp|bitcmp|cbranch|branch|wait|setreg|sendmsg|barrier)")
TWO_RESULTS = re.compile(r"v_((add|sub|subrev|mad)_co_|mad_[ui]64|div_scale|swap)")
READS_ITS_RESULT = re.compile(
    r"v_(dual_)?(fmac|writelane|swap|fma_mix(lo|hi))|s_(addk|mulk|cmov|bitset|fmac)"
)
READS_VCC = re.compile(r"v_dual_cndmask|v_div_fmas|s_cbranch_vcc")


def registers(text):
    found = set()
    for file, single, first, last, vcc in REGISTER.findall(text):
        found |= (
            {vcc} if vcc else {f"{file}{n}" for n in range(int(single or first), int(single or last) + 1)}
        )
    return frozenset(found)


@dataclass(frozen=True)
class Instruction:
    text: str
    name: str
    halves: tuple[tuple[str, ...], ...]
    """The operands of each half of a dual-issue pair, or of the one instruction."""
    reads: frozenset[str]
    writes: frozenset[str]

    @property
    def is_vector_alu(self):
        return self.name.startswith("v_")

    @property
    def is_transcendental(self):
        return kind_of(self.name) == "transcendental"

    @property
    def is_vector_memory(self):
        return kind_of(self.name) in ("lds", "global")


@cache
def decode(text):
    halves, reads, writes = [], frozenset(), frozenset()
    for half in text.split("::"):
        name, _, rest = half.strip().partition(" ")
        operands = tuple(rest.split(", "))
        results = 0 if NO_RESULT.match(name) else 2 if TWO_RESULTS.match(name) else 1
        writes |= registers(" ".join(operands[:results]))
        reads |= registers(" ".join(operands[0 if READS_ITS_RESULT.match(name) else results :]))
        reads |= {"vcc"} if READS_VCC.match(name) else set()
        halves.append(operands)
    return Instruction(text.strip(), mnemonic(text), tuple(halves), reads, writes)


class Outcome(Enum):
    SAFE = "nothing after this can be hurt"
    HURT = "this instruction is"


Step = Callable[[Instruction, int], int | Outcome]
"""From how far an instruction has got towards safety, how far it has after another one; or an Outcome."""


class Program:
    def __init__(self, listing):
        blocks, _ = read_blocks(listing)
        self.instructions, starts = [], {}
        for name, block in blocks.items():
            starts[name] = len(self.instructions)
            self.instructions += map(decode, block.instructions)
        self.successors = [
            [starts[target] for target in TARGET.findall(one.text)]
            + [index + 1] * (one.name not in ("s_branch", "s_endpgm"))
            for index, one in enumerate(self.instructions)
        ]
        if unknown := [
            one.text for one in self.instructions if one.name.startswith(("s_setpc", "s_swappc", "flat_"))
        ]:
            raise NotImplementedError(f"cannot follow {unknown[0]}")

    def find(self, pattern) -> Iterator[tuple[int, Instruction]]:
        matches = cache(re.compile(pattern).match)
        return ((index, one) for index, one in enumerate(self.instructions) if matches(one.name))

    def victims(self, start: int, step: Step) -> Iterator[str]:
        """The instructions that `step` finds hurt on any way on from `start`."""
        seen, ways = set(), sorted((0, index) for index in self.successors[start])
        while ways:
            progress, index = heappop(ways)  # the least safe way to an instruction stands for all
            if index in seen:
                continue
            seen.add(index)
            progress = step(self.instructions[index], progress)
            if progress is Outcome.HURT:
                yield f"{self.instructions[start].text} ... {self.instructions[index].text}"
            elif progress is not Outcome.SAFE:
                for following in self.successors[index]:
                    heappush(ways, (progress, following))

    def states(self, advance: Callable[[Instruction, int], int]) -> list[int]:
        """For each instruction, the bits that `advance` leaves set on any way to it."""
        before: list[int | None] = [0] + [None] * (len(self.instructions) - 1)
        changed = [0]
        while changed:
            index = heappop(changed)
            after = advance(self.instructions[index], before[index])
            for following in self.successors[index]:
                known = before[following]
                before[following] = after if known is None else known | after
                if before[following] != known and following not in changed:
                    heappush(changed, following)
        return [bits or 0 for bits in before]
