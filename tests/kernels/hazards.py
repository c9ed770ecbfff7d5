"""What an RDNA card needs of its machine code, beyond what a simulator or an emulator can show.

Each rule yields the offending instructions of a wave32 program.
"""

import re
from functools import cache, lru_cache, partial

from machine_code import Outcome, Program, registers

SAFE, HURT = Outcome.SAFE, Outcome.HURT

# Loads return through these queues. Scalar ones come back in any order, and the others in order.
QUEUES = {"global": r"(global|buffer|scratch)_load", "lds": r"ds_", "scalar": r"s_(buffer_)?load"}
COUNTERS = {
    "vmcnt": ["global"],
    "lgkmcnt": ["lds", "scalar"],
    "s_wait_loadcnt": ["global"],
    "s_wait_dscnt": ["lds"],
    "s_wait_kmcnt": ["scalar"],
}
AGES = 64
"""No wait leaves as many accesses in flight."""
REGISTERS = ["lds", "vcc", *(f"s{n}" for n in range(106)), *(f"v{n}" for n in range(256))]
"""LDS as a whole counts as one."""
YOUNGEST = sum(1 << AGES * number for number in range(len(REGISTERS)))
OLDEST = YOUNGEST << AGES - 1


@cache
def queue_of(name):
    return next((queue for queue, pattern in QUEUES.items() if re.match(pattern, name)), None)


@cache
def left_in_flight(text):
    """For each queue that an instruction waits on, how many accesses may still be in it."""
    name, _, operand = text.partition(" ")
    if name == "s_waitcnt":
        counts = re.findall(r"(\w+)\((\d+)\)", operand)
        return {queue: int(left) for counter, left in counts for queue in COUNTERS.get(counter, [])}
    if name in ("s_wait_loadcnt_dscnt", "s_wait_storecnt_dscnt"):
        vector, lds = divmod(int(operand, 0), 256)
        return {"lds": lds} | ({"global": vector} if "load" in name else {})
    return {queue: int(operand, 0) for queue in COUNTERS.get(name, [])}


@cache
def bits_of(names):
    """All the bits of these registers, in a queue's state."""
    return sum((1 << AGES) - 1 << AGES * REGISTERS.index(name) for name in names)


@lru_cache(len(QUEUES))
def in_flight(program, queue):
    """A bit for each register and each count of later accesses, set where such an access may be under way."""

    def advance(one, pending):
        if queue_of(one.name) == queue:
            if queue != "scalar":
                pending = (pending & ~OLDEST) << 1 | pending & OLDEST
            touches_lds = one.name.startswith(("ds_load", "ds_store"))
            return pending | bits_of(one.writes | ({"lds"} if touches_lds else set())) & YOUNGEST
        left = left_in_flight(one.text).get(queue)
        return pending if left is None else pending & YOUNGEST * ((1 << left) - 1)

    return program.states(advance)


def missing_wait(program, *, ordered_queues):
    """A load's register is read or written before the load is known to be back."""
    for queue in QUEUES:
        for one, pending in zip(program.instructions, in_flight(program, queue), strict=True):
            follows_in_order = queue_of(one.name) == queue and queue in ordered_queues
            if pending and pending & bits_of(one.reads if follows_in_order else one.reads | one.writes):
                yield one.text


def lds_access_pending_at_a_barrier(program):
    """Another wave may then read before a store has landed, or overwrite what a load has yet to read."""
    for index, barrier in program.find("s_barrier(_signal)?$"):
        if in_flight(program, "lds")[index] & bits_of(frozenset(["lds"])):
            yield barrier.text


def dual_issue_interlock(program):
    """Both first sources of a pair, or both second ones, are distinct VGPRs of one parity."""
    for _, pair in program.find("v_dual_"):
        # A constant between the sources, as in fmamk, has no bank.
        x, y = ((half[1], *filter(registers, half[2:])) for half in pair.halves)
        for sources in zip(x[:2], y[:2], strict=False):
            numbers = {int(source[1:]) for source in sources if re.fullmatch(r"v\d+", source)}
            if len(numbers) == 2 and sum(numbers) % 2 == 0:
                yield pair.text
                break


def transcendental_used_too_soon(program):
    """Its result needs six vector instructions, or two more transcendentals, or a wait for all results."""

    def step(result, one, passed):
        transcendental, vector = divmod(passed, 8)
        if vector > 5 or transcendental > 1 or one.is_vector_memory or "va_vdst(0)" in one.text:
            return SAFE
        if one.is_vector_alu and result & one.reads:
            return HURT
        return passed + one.is_vector_alu + 8 * one.is_transcendental

    for index, first in program.find("v_"):
        if first.is_transcendental:
            yield from program.victims(index, partial(step, first.writes))


def next_vector_instruction(is_hurt, *, past_nops=False):
    def step(one, state):
        if not one.is_vector_alu or (past_nops and one.name == "v_nop"):
            return state
        return HURT if is_hurt(one) else SAFE

    return step


def wmma_result_as_the_next_factor(program):
    """Some vector instruction must come between."""

    def is_hurt(result, one):
        return one.name.startswith("v_wmma") and result & registers(" ".join(one.halves[0][1:3]))

    for index, first in program.find("v_wmma"):
        yield from program.victims(index, next_vector_instruction(partial(is_hurt, first.writes)))


def permlane_after_a_compare_into_exec(program):
    step = next_vector_instruction(lambda one: one.name.startswith("v_permlane"), past_nops=True)
    for index, _ in program.find("v_cmpx"):
        yield from program.victims(index, step)


def wide_multiply_over_its_own_source(program):
    """The result's low word reaches the factors before its high word has been computed from them."""
    for _, one in program.find("v_mad_[ui]64"):
        result, _, *factors, _ = one.halves[0]
        if registers(result) & registers(" ".join(factors)):
            yield one.text


def registers_released_without_a_nop(program):
    for index, one in program.find("s_sendmsg"):
        if "DEALLOC_VGPRS" in one.text and program.instructions[index - 1].name != "s_nop":
            yield one.text


def scalar_register_read_too_soon(program):
    """Once the vector unit has read a pair of SGPRs, a new value there is not safe to read without a wait."""

    @cache
    def scalar_pairs(names):
        numbers = (
            106 if name == "vcc" else int(name[1:]) for name in names if name == "vcc" or name[0] == "s"
        )
        return sum({1 << number // 2 for number in numbers})

    def is_alu(one):
        return one.name[:2] in ("v_", "s_") and not queue_of(one.name)

    def step(register, by_vector, one, state):
        field = "sa_sdst" if not by_vector else "va_vcc" if register == "vcc" else "va_sdst"
        if f"{field}(0)" in one.text or queue_of(one.name) == "scalar":
            return SAFE
        if not is_alu(one):
            return state
        if by_vector and not one.is_vector_alu:  # the scalar unit itself waits for the vector unit's results
            if any((name == "vcc") == (register == "vcc") for name in one.reads):
                return SAFE
        elif register in one.reads:
            return HURT
        return SAFE if register in one.writes else state

    read_before = program.states(
        lambda one, read: read | scalar_pairs(one.reads) if one.is_vector_alu else read
    )
    for index, writer in enumerate(program.instructions):
        for register in writer.writes if is_alu(writer) else ():
            if scalar_pairs((register,)) & read_before[index]:
                yield from program.victims(index, partial(step, register, writer.is_vector_alu))


def rules_for(architecture):
    gfx12 = architecture.startswith("gfx12")
    rules = {
        # gfx12's global loads count down in order, but may write their registers out of order.
        "missing_wait": partial(missing_wait, ordered_queues=("lds",) if gfx12 else ("lds", "global"))
    }
    plain = [
        lds_access_pending_at_a_barrier,
        wmma_result_as_the_next_factor,
        permlane_after_a_compare_into_exec,
        registers_released_without_a_nop,
        scalar_register_read_too_soon if gfx12 else dual_issue_interlock,
    ]
    if architecture.startswith(("gfx110", "gfx11-")):  # RDNA 3.5 has mended these
        plain += [transcendental_used_too_soon, wide_multiply_over_its_own_source]
    return rules | {rule.__name__: rule for rule in plain}


def find_hazards(listing, architecture):
    """The offending instructions, by each rule that has any."""
    program = Program(listing)
    found = {name: list(rule(program)) for name, rule in rules_for(architecture).items()}
    return {name: offenders for name, offenders in found.items() if offenders}
