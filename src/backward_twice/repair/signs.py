"""Signs in the recorded graph of what the author meant, where the plain order would mislead.

A sign puts a behaviour first. It hides no other one, and takes no warning away.
"""

from __future__ import annotations

from backward_twice.analysis.source import calls
from backward_twice.analysis.source.paths import last_name
from backward_twice.model.evidence import IN_PLACE
from backward_twice.model.graphs import Node
from backward_twice.repair.boundary import Age, Boundary
from backward_twice.repair.effects import Effect
from backward_twice.repair.moves.base import Move, Problem

_COLLECTING = {"Add", "Stack", "Cat", "Sum", "Mean"}
_SCALING = {"Mul", "Div", "Neg"}
_PREPARING = _SCALING | {"Add", "Sub", "ToCopy", "View", "Unsqueeze", "Expand", "Repeat", "T"}
_COMPARING = ("Sub", "Div", "Mse", "SmoothL1", "Huber", "Xlogy", "BinaryCrossEntropy")


def favour(problem: Problem, move: Move, effect: Effect) -> bool:
    boundary = problem.boundary
    # A factor or a conversion only prepares a first value. Anything else is a constraint.
    is_prepared = all(each.leaf or each.op in _PREPARING for each in boundary.old_nodes)
    match move.id:
        case "sum_iterations":
            return _is_only_collected(boundary)
        case "empty_list":
            return _is_only_collected(boundary) or _is_emptied_elsewhere(problem)
        case "start_afresh":
            busy = {each.scope for each in boundary.making}
            has_reset = any(
                not s.is_initial and s.statement.scope not in busy for s in problem.flow.stores
            )
            is_spiking = _is_a_stateful_network(problem) and (
                has_reset or _has_a_time_loop(boundary)
            )
            return is_spiking or _is_only_collected(boundary) or _only_grows(boundary)
        case "own_reset":
            return _is_only_collected(boundary) or _is_a_stateful_network(problem)
        case "detach_data" | "detach_for_one_loss":
            return _is_a_target(boundary) or _is_another_models(problem, effect)
        case "create_graph":
            return _gradient_may_train(boundary) and not _has_chosen_no_graph(problem)
        case "keep_as_leaf":
            return bool(boundary.crash.optimizers) and not effect.lost
        case "drop_call":
            return bool(move.patches)
        case "make_parameter":
            return is_prepared
        case "recompute":
            return move.revives or (_has_lost_a_parameter(problem) and not is_prepared)
        case "step_later_apart":  # the graph is whole, and only the step came too early
            return IN_PLACE in boundary.crash.message
        case "sum_losses":  # the flag says that one forward pass is meant
            return boundary.earlier.retains and boundary.losses_came_first and not effect.added
    return move.id in ("clone_view", "detach_anew", "non_reentrant")


def _has_lost_a_parameter(problem: Problem) -> bool:
    """As in `self.scale = nn.Parameter(start).exp()`, which no module registers."""
    boundary, named = problem.boundary, problem.lookup.names
    constructors = [each.scope for each in boundary.making[-1:] if each.scope.name == "__init__"]
    makes_one = any(
        calls.calls_of(s, "Parameter") for each in constructors for s in each.statements
    )
    return makes_one and not boundary.old_leaves <= named.keys()


def _ways_up(boundary: Boundary) -> tuple[list[Node], list[Node]]:
    """The new nodes that lead to a carrier, and those of them in which other tensors join it."""
    through = boundary.graph.above(*(each.node.id for each in boundary.carriers))
    nodes = [n for n in boundary.graph.nodes if n.id in through and n.id not in boundary.old]
    return nodes, [n for n in nodes if any(each.node not in through for each in n.inputs)]


def _is_only_collected(boundary: Boundary) -> bool:
    """The old tensors have had their backward, and only join a sum. Detached, they are a constant."""
    graph, meeting = boundary.graph, _ways_up(boundary)[1]
    later = {graph.by_id[each].op for each in graph.above(*(node.id for node in meeting))}
    is_a_sum = later <= _COLLECTING | _SCALING and {node.op for node in meeting} <= _COLLECTING
    return is_a_sum and all(each.node.used_by for each in boundary.carriers)


def _only_grows(boundary: Boundary) -> bool:
    """As in `out += member(x)`: nothing reads or fades the old value, so it can only pile up."""
    nodes = (
        boundary.graph.by_id[n]
        for each in boundary.carriers
        for n in (each.node.id, *each.consumers)
    )
    return boundary.age is Age.CARRIED and all(each.op == "Add" for each in nodes)


def _is_a_stateful_network(problem: Problem) -> bool:
    """Several layers of one class each keep a state, as spiking neurons do."""
    layers = {
        (each.classes, each.owner) for each in problem.flow.keepers if "Module" in each.classes
    }
    return len(layers) > len({classes for classes, _ in layers})


def _has_a_time_loop(boundary: Boundary) -> bool:
    """One iteration makes the state several times, so it covers a sequence by itself."""
    node = boundary.carriers[0].node
    twins = [
        each for each in boundary.graph.nodes if (each.place, each.op) == (node.place, node.op)
    ]
    carriers = [
        each
        for each in boundary.carriers
        if (each.node.place, each.node.op) == (node.place, node.op)
    ]
    return len({each.id for each in twins} - boundary.old) > len(carriers)


def _is_emptied_elsewhere(problem: Problem) -> bool:
    names = {each.name for each in problem.flow.keepers}
    clearing = (
        call for each in problem.program.statements for call in calls.calls_of(each, "clear")
    )
    return any(last_name(calls.receiver(each)) in names for each in clearing)


def _is_a_target(boundary: Boundary) -> bool:
    """A model's earlier output is compared with a new one, and goes through no layer on its way."""
    nodes, meeting = _ways_up(boundary)
    inputs = [boundary.graph.by_id[each.node] for node in nodes for each in node.inputs]
    # A divergence multiplies, and so does an advantage that weighs a log-probability.
    is_a_weight = boundary.takes_data and any(each.op == "Mul" for each in meeting)
    return (
        boundary.age is Age.ONCE
        and boundary.old_leaves <= boundary.new_leaves
        and not any(each.leaf or each.op == "T" for each in inputs)
        and (is_a_weight or any(each.op.startswith(_COMPARING) for each in meeting))
    )


def _is_another_models(problem: Problem, effect: Effect) -> bool:
    """What a loss no longer reaches has an optimizer of its own, and a loss that trains only it."""
    training, optimizers = problem.training, problem.boundary.crash.optimizers
    lost, losers = {each.leaf for each in effect.lost}, {each.loss for each in effect.lost}
    theirs = {leaf for each in optimizers if each.leaves & lost for leaf in each.leaves}
    others = [each for each in training.losses if each not in losers and each.used & lost]
    is_apart = all(each.leaf not in theirs for each in effect.trains if each.loss in losers)
    is_late = losers == {training.failing} or bool(problem.boundary.writes)
    return bool(others) and is_apart and is_late and all(each.used <= theirs for each in others)


def _gradient_may_train(boundary: Boundary) -> bool:
    """The returned gradient was seen in a loss, or it is that of an input of a model in training."""
    held = {leaf for each in boundary.crash.optimizers for leaf in each.leaves}
    is_of_an_input = boundary.call.kind == "grad" and not boundary.earlier.inputs & held
    return boundary.crash.gradient_in_loss or (is_of_an_input and bool(held & boundary.old_leaves))


def _has_chosen_no_graph(problem: Problem) -> bool:
    """The earlier call names `create_graph`, so its author knows of it."""
    statements = problem.program.frames(problem.boundary.earlier.site)[-1:]
    return any(k.arg == "create_graph" for s in statements for c in s.calls for k in c.keywords)
