"""Runs what computes lengths, slots and tables first, so that bad ones are refused before any write."""

from ..dispatch.plan import ContentCheck
from .nodes import Call, Foreign, Node, TorchStep
from .order import Order
from .regions import Region


def checked_regions(call: Call, content: ContentCheck) -> list[Region]:
    return [call.arrays[operand.name] for operand in content.operands]


def prepare_checks(order: Order) -> set[Node]:
    """Moves those nodes to the front that can go there and write only temporaries, and returns them."""
    nodes = order.nodes
    callables = [node for node in nodes if isinstance(node, Foreign)]
    previous: dict[Node, Node] = dict(zip(callables[1:], callables, strict=False))
    early: set[Node] = {node for node in callables if isinstance(node, TorchStep)}
    late: set[Node] = set()

    def prerequisites(node: Node) -> list[Node]:
        found = [writer for region in node.reads for writer in order.producers(node, region)]
        found += [user for r in node.writes for user in order.before(node, r) if node.conflicts_with(user)]
        return [*found, previous[node]] if node in previous else found

    def take(producer: Node) -> None:
        needed, pending = set(), [producer]
        while pending:
            if (node := pending.pop()) in early or node in needed:
                continue
            if node in late or not all(order.storages[region].temporary for region in node.writes):
                late.add(producer)
                return
            needed.add(node)
            pending += prerequisites(node)
        early.update(needed)

    for call in (node for node in nodes if isinstance(node, Call)):
        for content in call.plan.content_checks:
            for region in checked_regions(call, content):
                if producer := order.producer(call, region):
                    take(producer)
    order.move_to_front(early)
    return early
