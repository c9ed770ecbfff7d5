"""What compiling refuses, and how it says so."""

from ..attn.epilogue import QUANTIZE_Q8
from ..attn.rescale import SINK_RESCALE
from ..dispatch.errors import AliasError, UnsupportedError
from .nodes import Call, Node
from .order import Order
from .regions import Region


def check_recording(order: Order) -> None:
    """The faults that no fusion or choice of kernel can mend."""
    for node in order.nodes:
        _expect_written_first(order, node)
        if isinstance(node, Call):
            try:
                node.check_aliases()
            except AliasError as error:
                raise AliasError(_refusal(order, node, error)) from None
            if node.operation is SINK_RESCALE:
                _expect_no_q8_copy(order, node)
    for node in reversed(order.nodes):
        if isinstance(node, Call):
            _expect_read(order, node)


def check_owners(order: Order) -> None:
    """Every call that is left needs a kernel."""
    for node in order.nodes:
        if isinstance(node, Call):
            try:
                _ = node.plan
            except UnsupportedError as error:
                raise UnsupportedError(_refusal(order, node, error)) from None


def _expect_written_first(order: Order, node: Node) -> None:
    for name, region in node.arrays.items():
        if name not in node.written and order.storages[region].temporary and not order.producer(node, region):
            why = f"{name} is a temporary, which has no contents of its own, and no earlier node writes it"
            raise ValueError(_refusal(order, node, why))


def _expect_read(order: Order, node: Call) -> None:
    """This is how a result shows that was handed to code which the graph cannot record."""
    results = [region for region in node.writes if region.span]
    if results and all(
        order.storages[r].temporary and not order.readers(node, r, direct=True)[0] for r in results
    ):
        why = (
            "no node reads its results, and they are not among the outputs. Code that is not an hrx "
            "call, and a reshape that has to copy, run at once and unseen; record them with graph.foreign "
            "or hrx.copy"
        )
        raise ValueError(_refusal(order, node, why))


def _expect_no_q8_copy(order: Order, rescale: Call) -> None:
    out = rescale.arrays["out"]
    for node in order.before(rescale, out):
        quantizes = isinstance(node, Call) and node.operation is QUANTIZE_Q8
        source = node.arrays["x"] if quantizes else node.arrays["out"] if "out_q8" in node.arrays else None
        if source and source.overlaps(out):
            why = f"the Q8 copy that {node} published would miss this rescale; call hrx.quantize_q8 after it"
            raise ValueError(_refusal(order, rescale, why))
        if node.overwrites(out) and not node.reads_from(out):
            return


def _refusal(order: Order, node: Node, why: object) -> str:
    consumers = order.consumers(node)
    lines = [f"{node}, recorded at {node.site}: {why}"]
    for call in (node, *consumers):
        if isinstance(call, Call):
            lines += [f"  {name} at {call}: {reason}" for name, reason in call.not_fused.items()]
    lines.append(f"  consumers: {', '.join(map(str, consumers)) or 'none'}")
    lines += [f"  {name}: {_placement(order, node, name)}" for name in node.arrays]
    return "\n".join(lines)


def _placement(order: Order, node: Node, name: str) -> str:
    region = node.arrays[name]
    storage = order.storages[region]
    role = "written" if name in node.written else "read"
    layout = f"{role}, {region.dtype} {region.shape}, byte strides {region.stride_bytes}"
    if not region.span:
        return layout
    relations = [
        f"{_relation(region, other)} {other_name}"
        for other_name, other in node.arrays.items()
        if other_name != name and order.storages[other] is storage
    ]
    if name not in node.written and (producer := order.producer(node, region)):
        relations.append(f"written by {producer}")
    kind = "temporary" if storage.temporary else "storage"
    return (
        f"{layout}, at offset {region.address - storage.span.start} of {kind} {storage.name} "
        f"({len(storage.span)} bytes on {storage.device}); {', '.join(relations) or 'no alias'}"
    )


def _relation(region: Region, other: Region) -> str:
    return (
        "the same view as"
        if region.same_as(other)
        else "overlaps"
        if region.overlaps(other)
        else "apart from"
    )
