"""torchviz's own graph, with what it cannot show: what is freed, and where backward raises."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from backward_twice.analysis.carriers import Carrier
from backward_twice.model.graphs import Graph, Node, State, TorchvizGraph
from backward_twice.model.live import STAND_IN
from backward_twice.views import text
from backward_twice.views.graph.cards import FROM_BEFORE, state_word
from backward_twice.views.graph.fitting import fitted
from backward_twice.views.graph.layout import run_graphviz

_EDGE = re.compile(r"\t(\d+) -> (\d+)( \[dir=none\])?")
_BOX = re.compile(r'\t"?([\d_]+)"? \[label=(?:"((?:\\.|[^"\\])*)"|(\w+))', re.DOTALL)
RED = "#d1352b"
_RAISER_FILL = "#ffd9d6"
_UNSEEN = "#010203"  # the colour of a label that only keeps its place free
_SCALE = 1.2
_CHAR, _LINE = 6.1, 11  # in points, in torchviz's font
_WORDS = {
    "freed": "freed",
    "changed": "changed in place",
    "packed": state_word("packed"),
    "unknown": "unknown",
}
_STYLES = {
    "held": {"fillcolor": "orange"},
    "changed": {"fillcolor": "orange", "color": RED, "penwidth": "2"},
}
_GONE = {"fillcolor": "white", "style": "filled,dashed", "class": "bt-gone"}


def marked(
    drawn: TorchvizGraph, graph: Graph, raiser: int | None = None, carriers: Sequence[Carrier] = ()
) -> Any:
    """A copy of torchviz's `Digraph`, restyled to the state that `graph` was read in."""
    dot = drawn.dot.copy()
    nodes = {box: graph.by_id[node] for node, box in drawn.boxes.items() if node in graph.by_id}
    for box, node in nodes.items():
        if node.op == STAND_IN:
            dot.node(box, FROM_BEFORE)
    labels = _labels(dot)
    _mark_saved(dot, nodes, labels)
    if not drawn.shows_saved:
        _add_saved(dot, nodes)
    if raiser in drawn.boxes:
        label = f"{labels[drawn.boxes[raiser]]}\nbackward raises here"
        dot.node(drawn.boxes[raiser], label, fillcolor=_RAISER_FILL, color=RED, penwidth="2.5")
    for carrier in carriers:
        name = text.printable((*carrier.names, "")[0]).replace("\\", "\\\\").replace("&", "&amp;")
        for consumer in carrier.consumers:
            ends = drawn.boxes[carrier.node.id], drawn.boxes[consumer]
            index = dot.body.index("\t{} -> {}\n".format(*ends))
            _restyle_edge(dot, index, label=f" {name}", color=RED, penwidth="2.5")
            name = ""
    return dot


def _labels(dot: Any) -> dict[str, str]:
    return {box[1]: box[2] or box[3] for box in map(_BOX.match, dot.body) if box}


def _restyle_edge(dot: Any, index: int, **attributes: str) -> None:
    tail, _, head = dot.body[index].split()[:3]
    dot.edge(tail, head, **attributes)
    dot.body[index] = dot.body.pop()


def _state(node: Node, slot: str) -> State:
    states = {each.name: each.state for each in node.saved}
    return "freed" if node.is_freed else states.get(slot, "held")


def _mark_saved(dot: Any, nodes: dict[str, Node], labels: dict[str, str]) -> None:
    """One box can stand for a tensor that several nodes saved, or that is also a leaf."""
    links: dict[str, dict[int, State]] = defaultdict(dict)
    lives_on: set[str] = set()
    for index, line in enumerate(dot.body):
        if not (edge := _EDGE.match(line)):
            continue
        if not edge[3]:
            lives_on.update(edge.groups())
            continue
        node, box = (edge[1], edge[2]) if edge[1] in nodes else (edge[2], edge[1])
        slot = dot.body[index + 1].partition('"')[2].partition("\n")[0]
        links[box][index] = _state(nodes[node], slot)
    for box, states in links.items():
        state, *others = set(states.values())
        is_whole = not others and box not in lives_on
        if is_whole and state != "held":
            dot.node(box, f"{labels[box]}\n{_WORDS[state]}", **_STYLES.get(state, _GONE))
        for index, each in states.items():
            if each != "held":
                label = {} if is_whole else {"label": f" {_WORDS[each]}"}
                _restyle_edge(dot, index, **label, dir="none", style="dashed")


def _add_saved(dot: Any, nodes: dict[str, Node]) -> None:
    """`show_saved` would have raised or recomputed, so these boxes come from our own reading."""
    linked = {end for e in map(_EDGE.match, dot.body) if e and e[3] for end in e.groups()}
    for box, node in nodes.items():
        for number, saved in enumerate(() if box in linked else node.saved):
            shape = "" if saved.shape is None else f" ({', '.join(map(str, saved.shape))})"
            label = "\n".join(filter(None, [saved.name, shape, _WORDS.get(saved.state)]))
            dot.node(f"{box}_{number}", label, **_STYLES.get(saved.state, _GONE))
            style = "solid" if saved.state == "held" else "dashed"
            dot.edge(box, f"{box}_{number}", dir="none", style=style)


def on_one_layout(moments: Sequence[Any]) -> list[Any]:
    """Copies of the moments of one graph that Graphviz lays out alike.

    Its layout depends only on the sizes of boxes and labels, so those are made the same.
    """
    dots = [dot.copy() for dot in moments]
    for dot in dots:  # "freed" takes the place of the shape, so that the box need not grow
        dot.body[:] = [re.sub(r"\n \([\d, ]*\)(?=\nfreed)", "", line) for line in dot.body]
    labels = [_labels(dot) for dot in dots]
    for box in labels[0]:
        versions = {each.get(box, "") for each in labels}
        if len(versions) > 1:
            lines = [each.strip("\n").split("\n") for each in versions]
            width = max(54, 9 + _CHAR * max(text.columns(line) for each in lines for line in each))
            height = 6 + _LINE * max(map(len, lines))
            for dot in dots:
                dot.node(
                    box, fixedsize="true", width=f"{width / 72:.3f}", height=f"{height / 72:.3f}"
                )
    for index, statements in enumerate(zip(*(dot.body for dot in dots), strict=False)):
        found = [re.search(r'label="([^"]+)"', line) for line in statements]
        if all(map(_EDGE.match, statements)) and (label := next(filter(None, found), None)):
            for dot, own in zip(dots, found, strict=True):
                if not own:
                    _restyle_edge(dot, index, label=label[1], dir="none", fontcolor=_UNSEEN)
    return dots


def _raiser_span(svg: str) -> tuple[float, float] | None:
    found = re.search(f'<polygon fill="{_RAISER_FILL}"[^>]* points="([^"]+)"', svg)
    if found is None:
        return None
    xs = [float(point.split(",")[0]) for point in found[1].split()]
    return min(xs) * _SCALE, (max(xs) + 8) * _SCALE  # Graphviz pads each side by 4 points


def svg_of(dot: Any, description: str) -> str:
    """Inline, so that its arrows can take the colour of the page's text."""
    dot = dot.copy()
    dot.graph_attr = {"ranksep": "0.16", "nodesep": "0.12", "bgcolor": "transparent"}
    dot.node_attr["margin"] = "0.06,0.04"
    dot.edge_attr.update(fontname="monospace", fontsize="10", arrowsize="0.7")
    # A tensor with no name gets an empty line, on which pygraphviz's Graphviz can crash.
    svg = run_graphviz(dot.source.replace('label="\n ', 'label="'), "svg")
    view_box, body = re.findall(r'(?s)<svg.*?viewBox="([^"]+)"[^>]*>(.*)</svg>', svg)[0]
    body = re.sub(r'(?s)<!--.*?-->|<title>.*?</title>|(?<=<g) id="\w+"', "", body)
    body = re.sub(f'<text[^>]* fill="{_UNSEEN}"[^>]*>[^<]*</text>', "", body)
    width = float(view_box.split()[2]) * _SCALE
    return (
        f'<svg class="bt-torchviz" role="img" aria-label="{text.escape(description)}"'
        f' viewBox="{view_box}" width="{width:.0f}" {fitted(width, _raiser_span(body))}>'
        f"{''.join(body.splitlines())}</svg>"
    )
