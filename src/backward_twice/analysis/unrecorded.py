"""What can be said about a second backward that nothing recorded: which tensors have a graph.

The failed backward has freed the new nodes too, so the old ones cannot be told from them. A wrong
guess could stop training, so this names no cause, and gives no edit.
"""

from __future__ import annotations

import re

from backward_twice.analysis.chapters import LESSONS
from backward_twice.analysis.source.paths import first_name, is_attribute
from backward_twice.analysis.source.program import Program, carried_by
from backward_twice.analysis.wording import listed
from backward_twice.model.evidence import Crash, ReachableTensor
from backward_twice.model.findings import Finding, Fix, marks
from backward_twice.model.graphs import Graph

MAX_SUSPECTS, MAX_TENSORS = 3, 200
_RECORD = (
    "Run the code again, from where it builds the model, under `with bt.watch():` or with "
    "`backward-twice run`. The report then names the tensor and the lines, and gives the fixes."
)
_RECORD_A_CELL = (
    "Record one more run of the failing cell. Its report gives the cause and the fixes."
)
_MISSED = (
    "A recording was running. So the graph is older than the recording, or this line reads saved "
    "tensors by itself, outside backward."
)


def unrecorded(crash: Crash, program: Program) -> Finding:
    names = _suspects(crash, crash.graph, program) if crash.graph else ()
    headline = "Backward needed saved tensors that an earlier backward had freed."
    if names:
        headline += (
            " That graph was not recorded, so the cause is not known. Of the tensors that have a graph, "
            f"look first at {listed(names)}."
        )
    return Finding(
        "second_backward",
        "unknown",
        LESSONS["unknown"],
        headline,
        names,
        marks(failed=(crash.site.place, "they are needed here")),
        (
            Fix(
                "record",
                _RECORD_A_CELL if crash.site.starts_in_a_cell else _RECORD,
                "That takes one more run.",
                "record",
                "same",
            ),
        ),
        remarks=(_MISSED,) if crash.last_made else (),
        retain_reason="it is right only for several gradients of one forward pass.",
        is_certain=False,
    )


def _suspects(crash: Crash, graph: Graph, program: Program) -> tuple[str, ...]:
    """First those that outlive an iteration, and then those that another loss shares."""
    spent = (n.id for n in graph.nodes if any(each.state != "held" for each in n.saved))
    stale, roots = graph.above(*spent), {each.node for each in graph.roots}
    loops = program.loops_around(crash.site)
    carried = {name for each in loops for name in carried_by(each)}
    in_loop = {name.id for loop in loops[:1] for each in loop.inside() for name in each.names}
    shared = {node for each in crash.holdings for node in each.shares} & stale
    edges = (edge for node in graph.nodes if node.id not in shared for edge in node.inputs)
    seam = {edge.node for edge in edges} & shared

    def weight(tensor: ReachableTensor) -> int:
        name, stores = first_name(tensor.path), program.stores(tensor.path)
        if name in carried or any(
            each.builds_on_itself and each.statement.scope.definition
            for each in stores
            if is_attribute(tensor.path)
        ):
            return 5
        if tensor.node not in stale:
            return 2 * tensor.is_on_module
        is_remade = any(loop.contains(each.statement) for loop in loops[:1] for each in stores)
        if tensor.node not in roots and (
            is_attribute(tensor.path) or (name in in_loop and not is_remade)
        ):
            return 4
        return 3 if tensor.node in seam else 1

    def rank(tensor: ReachableTensor) -> tuple[int, float]:
        node = graph.by_id.get(tensor.node or -1)
        return -weight(tensor), node.sequence if node else float("inf")

    tensors = [each for each in crash.holdings if each.node is not None]
    tensors = sorted(tensors, key=lambda each: each.node not in stale)[:MAX_TENSORS]
    wholes = {re.sub(r"\[\d+\]", "[]", each.path): each for each in tensors[::-1]}
    ranked = sorted(filter(weight, wholes.values()), key=rank)
    return tuple(each.path for each in ranked[:MAX_SUSPECTS])
