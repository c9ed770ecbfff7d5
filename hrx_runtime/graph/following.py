"""Which of the torch operations in a recording a plan repeats, so that none of their results goes stale."""

from collections.abc import Callable, Collection, Mapping, Sequence

from .nodes import Node, TorchStep
from .region_map import RegionMap
from .regions import Region


def followed_steps(
    steps: Sequence[TorchStep], nodes: Sequence[Node], outputs: Sequence[Region], inputs: Mapping[str, Region]
) -> list[TorchStep]:
    """They read nothing that an earlier node writes, so they can run before every node."""
    used, given, made = RegionMap[str](), RegionMap[str](), RegionMap[TorchStep]()
    used.add(outputs, "an output")
    for node in nodes:
        for name, region in node.arrays.items():
            used.add([region], node.naming(name))
    for name, region in inputs.items():
        for known in (used, given):
            known.add([region], f"the input {name}")
    for step in steps:
        made.add(step.results, step)

    def operands(step: TorchStep) -> list[Region]:
        """Changing a tensor that the block made, or filling any, only sets its first contents."""
        return [r for r in step.reads if r.span and not (r in step.writes and (step.fills or made.find([r])))]

    def recorded_source(step: TorchStep) -> str | None:
        return used.find(operands(step))

    def any_source(step: TorchStep) -> str | None:
        from_outside = step.opaque or not all(made.find([region]) for region in operands(step))
        return recorded_source(step) or ("a tensor from outside the block" if from_outside else None)

    for step, source in _dependent(steps, recorded_source).items():
        if input_name := given.find(step.results):
            raise ValueError(
                f"{step}, recorded at {step.site}, computes {input_name} from {source}, so a run would "
                "overwrite that input or leave it stale; name the array that it is computed from instead"
            )
    varying = [step for step in _dependent(steps, any_source) if not given.find(step.results)]
    _feeding(varying, used, ())
    # What Python went on to do with a number or a shape is unknown, so it has to stay the same.
    sources = _dependent(steps, recorded_source)
    for step, source in sources.items():
        step.source = source
        if any(result.anchor and result.anchor.moved() for result in step.results):
            raise ValueError(
                f"what {step} at {step.site} computed from {source} has been resized since, so a run cannot "
                "compute it again"
            )
    followed = _feeding(varying, used, {step for step in sources if step.decides})
    _expect_repeatable(followed, used)
    return followed


def _dependent(
    steps: Sequence[TorchStep], source_of: Callable[[TorchStep], str | None]
) -> dict[TorchStep, str]:
    """Each step that has a source, or takes or changes what such a step had, with that source."""
    found: dict[TorchStep, str] = {}
    derived, read = RegionMap[str](), RegionMap[str]()
    for step in steps:
        if source := derived.find(step.reads) or read.find(step.writes) or source_of(step):
            found[step] = source
            derived.add(step.writes, source)
            read.add(step.reads, source)
    return found


def _feeding(
    steps: Sequence[TorchStep], used: RegionMap[str], wanted: Collection[TorchStep]
) -> list[TorchStep]:
    """The wanted steps and those that write something in `used`, to which it adds what they read."""
    for step in reversed(steps):
        if step in wanted or used.find(step.writes):
            for name in step.arrays.keys() - (step.written - step.updated):
                used.add([step.arrays[name]], used.find([step.arrays[name]]) or step.naming(name))
    return [step for step in steps if step in wanted or used.find(step.writes)]


def _expect_repeatable(steps: Sequence[TorchStep], used: RegionMap[str]) -> None:
    computed = RegionMap[TorchStep]()
    for step in steps:
        lasting = [step.arrays[name] for name in step.updated if not computed.find([step.arrays[name]])]
        if lasting or step.opaque:
            fault = "changed" if lasting else "took a sparse or other unusual tensor to compute"
            array = used.find(lasting or step.writes) or "a shape"
            raise ValueError(
                f"{step}, recorded at {step.site}, {fault} {array}, and a run cannot repeat that. Do it "
                "outside the `with` block, or record it with graph.foreign"
            )
        computed.add(step.results, step)
