"""What trained what in a run, as the links of a figure.

The run shows what became of a whole loss's gradient. Its graphs show which term sent it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from backward_twice.analysis.wording import joined, listed
from backward_twice.model.graphs import Node
from backward_twice.model.training import Account, Change, Delivery, Ledger, Link, Turn
from backward_twice.repair.effects import Loss
from backward_twice.repair.naming import covering, paths_to

_NONE, _ZERO = Delivery("none"), Delivery("zero")
Term = tuple[str, int]  # a variable, and the place in its sum; 0 for all of it
Cells = dict[str, tuple[Delivery, Change]]


@dataclass
class _Source:
    """A loss, or one of its terms."""

    loss: str  # in words
    term: Term  # its variable is empty if it has none
    deliveries: dict[str, Delivery] = field(default_factory=dict)

    @property
    def trained(self) -> set[str]:
        return {name for name, each in self.deliveries.items() if each.fate == "trains"}


def _variable(node: Node) -> str:
    paths = (each.path for each in node.live_names)
    return next((each for each in paths if re.fullmatch(r"[\w.]+(\['\w+'\])?", each)), "")


def _name_of(turn: Turn) -> str:
    """A constant factor, such as a gradient scaler's, does not hide the loss's variable."""
    if len(turn.graph.roots) != 1:
        return ""
    node = turn.graph.by_id[turn.graph.roots[0].node]
    while not _variable(node) and len(node.inputs) == 1 and node.op in ("Mul", "Div", "Neg"):
        node = turn.graph.by_id[node.inputs[0].node]
    return _variable(node) if node.is_scalar or node.id == turn.graph.roots[0].node else ""


def _terms(turn: Turn) -> Iterator[tuple[Term, set[str], bool]]:
    """From left to right: each term, the tensors that it reaches, and whether its weight is zero."""
    reach = Loss(turn.call, turn.graph, frozenset()).reach()
    found: dict[int, list[str]] = {}  # for each term, the variables that it is a part of
    pending = [(each.node, [_name_of(turn)]) for each in reversed(turn.graph.roots)]
    seen = set()
    while pending:
        key, above = pending.pop()
        if key not in seen:
            seen.add(key)
            node = turn.graph.by_id[key]
            above = [*above, name] if (name := _variable(node)) else above
            if key in reach:
                found[key] = above
            else:
                pending += [(each.node, above) for each in reversed(node.inputs)]
    for key, above in found.items():
        siblings = [each for each, names in found.items() if above[-1] in names]
        number = siblings.index(key) + 1 if len(siblings) > 1 else 0
        tensors = {turn.tensors[leaf] for leaf in reach[key] if leaf in turn.tensors}
        yield (above[-1], number), tensors, key in turn.silent


def _split(account: Account, loss: str) -> list[_Source]:
    sources: dict[Term, _Source] = {}
    for turn in account.turns:
        for term, tensors, is_silent in _terms(turn):
            known = sources.setdefault(term, _Source(loss, term)).deliveries
            for name in tensors & account.deliveries.keys():
                known[name] = known.get(name, _ZERO) if is_silent else account.deliveries[name]
    explained = {item for each in sources.values() for item in each.deliveries.items()}
    if explained.issuperset(account.deliveries.items()):
        return list(sources.values())
    # A checkpoint hides a part of the graph, or the copied graphs are not like the others.
    return [_Source(loss, (_name_of(account.turns[0]), 0), account.deliveries)]


def _sources(ledger: Ledger) -> list[list[_Source]]:
    accounts = [each for each in ledger.accounts if each.turns and each.deliveries]
    names = [_name_of(each.turns[0]) for each in accounts]
    stacks = [each.turns[0].call.site.stack for each in accounts]
    counts, found = Counter(names), []
    for account, name, stack in zip(accounts, names, stacks, strict=True):
        words = f"`{name}`" if name else "the loss"
        if counts[name] > 1 or (not name and len(accounts) > 1):
            graph = account.turns[0].graph
            made = (graph.by_id[each.node].place for each in graph.roots)
            own = (line for line in stack if sum(line in each for each in stacks) == 1)
            line = next(filter(None, [*own, *made, *stack]), None)
            words += f" of line {line.line}" if line else ""
        found.append(_split(account, words))
    return found


class _Reference:
    """A link is called cut or added only if both runs know its tensor by the same name."""

    def __init__(self, wanted: Ledger, ledger: Ledger, own: list[_Source]) -> None:
        self._sources = [each for loss in _sources(wanted) for each in loss]
        self._shared = set(wanted.tensors).intersection(ledger.tensors) - ledger.unnamed
        self._trained = {name for each in self._sources for name in each.trained} & self._shared
        self.untrained = self._trained.difference(*(each.trained for each in own))
        # A loss that the reference lacks may pass another one's gradient on.
        self._relayed = {name for each in own if not self._alike(each) for name in each.trained}

    def _alike(self, source: _Source) -> list[_Source]:
        name = source.term[0]
        named = [each for each in self._sources if name and each.term[0] == name]
        return [each for each in named if each.term == source.term] or named

    def changes(self, source: _Source) -> dict[str, Change]:
        alike = self._alike(source)
        allowed = {name for each in alike for name in each.trained} if alike else self._trained
        cut = self.untrained & source.deliveries.keys()
        if alike:
            always = self._shared.intersection(*(each.trained for each in alike))
            cut |= always - source.trained - self._relayed
        added = (source.trained & self._shared) - allowed
        return {name: "cut" if name in cut else "added" for name in cut | added}


def _label(sources: list[_Source], is_whole: bool) -> str:
    loss = sources[0].loss
    if is_whole:
        return loss
    numbers = defaultdict(list)
    for name, number in (each.term for each in sources):
        numbers[f"`{name}`" if name and f"`{name}`" not in loss else loss].append(number)
    words = []
    for name, found in numbers.items():
        places = [str(each) for each in sorted(found) if each]
        which = f"{len(places)} terms" if places[3:] else f"term{'s' * bool(places[1:])} "
        whole = f"the sum {name}" if name.startswith("`") else name
        words.append(f"{which}{joined(places) * (not places[3:])} of {whole}" if places else name)
    return joined(words)


def _links(loss: str, cells: Cells, ledger: Ledger, paths: dict[str, list[str]]) -> Iterator[Link]:
    """The tensors of one model that fare alike share a link."""
    groups: dict[tuple[str, Delivery, Change], dict[str, None]] = defaultdict(dict)
    for name in filter(cells.__contains__, ledger.tensors):
        groups[re.sub(r"\[\d+\]$", "", paths[name][0]), *cells[name]][name] = None
    for (first, delivery, change), names in groups.items():
        part = first if first in ledger.unnamed else listed(covering(names, paths), 3)
        yield Link(loss, part, delivery, change)


def links_of(ledger: Ledger, wanted: Ledger | None = None) -> list[Link]:
    """With the ledger of a reference, the links that differ from its own are marked."""
    losses = _sources(ledger)
    own = [each for loss in losses for each in loss]
    reference = _Reference(wanted, ledger, own) if wanted else None
    paths = {name: paths_to(name, ledger.modules) for name in ledger.tensors}
    links: list[Link] = []
    unreached = set(ledger.tensors)
    for sources in losses:
        alike: dict[frozenset[tuple[str, tuple[Delivery, Change]]], list[_Source]] = {}
        for source in sources:
            changes = reference.changes(source) if reference else {}
            names = {*source.deliveries, *changes}
            cells = ((n, (source.deliveries.get(n, _NONE), changes.get(n, ""))) for n in names)
            alike.setdefault(frozenset(cells), []).append(source)
            unreached -= names
        for shared, group in alike.items():
            links += _links(_label(group, len(alike) == 1), dict(shared), ledger, paths)
    cut = reference.untrained if reference else set()
    rest: Cells = {name: (_NONE, "cut" if name in cut else "") for name in unreached}
    return list(dict.fromkeys([*links, *_links("", rest, ledger, paths)])) if losses else []
