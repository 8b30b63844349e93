"""The reader's own names for losses and for the parts of their model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from functools import cached_property
from typing import TypeVar

from backward_twice.analysis.source import calls
from backward_twice.analysis.source.paths import steps_of
from backward_twice.analysis.wording import listed
from backward_twice.repair.boundary import leaves_among
from backward_twice.repair.effects import Link, Loss
from backward_twice.repair.moves.base import Problem

Key = TypeVar("Key")


def paths_to(leaf: str, modules: Container[str | None]) -> list[str]:
    """The paths of the modules above a leaf, outermost first, and then its own."""
    steps = steps_of(leaf)
    above = ("".join(steps[: n + 1]) for n in range(len(steps)))
    return [*(each for each in above if each in modules and each != "self"), leaf]


def covering(leaves: Collection[Key], paths: Mapping[Key, list[str]]) -> list[str]:
    """The fewest names that cover these leaves and no others."""
    outside = {path for leaf, own in paths.items() if leaf not in leaves for path in own}
    inside = ([each for each in paths.get(leaf, ()) if each not in outside] for leaf in leaves)
    return list(dict.fromkeys(each[0] for each in inside if each))


class Names:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    @cached_property
    def _paths(self) -> dict[int, list[str]]:
        nodes = (node for loss in self._problem.training.losses for node in loss.graph.nodes)
        known, found = self._problem.lookup.names, {}
        things = (item for scene in self._problem.lookup.scenes for item in scene.things.items())
        modules = {known.get(key) for key, thing in things if "Module" in thing.classes}
        for leaf in leaves_among(nodes) & known.keys():
            found[leaf] = paths_to(known[leaf], modules)
        return found

    def parts(self, leaves: Collection[int]) -> str:
        is_old = self._problem.boundary.old_leaves.issuperset(leaves)
        unnamed = f"the parameters behind {self._problem.subject}" if is_old else "other parameters"
        return listed(sorted(covering(leaves, self._paths)), 3) or unnamed

    def loss(self, loss: Loss) -> str:
        names = {each: self._variable_of(each) for each in self._problem.training.losses}
        name = names.get(loss)
        if name and [*names.values()].count(name) == 1:
            return f"`{name}`"
        others = (each.call.site for each in names if each is not loss)
        pairs = (self._problem.program.parting(loss.call.site, each) for each in others)
        is_in_helper = any(
            each.call.site.place == loss.call.site.place for each in names if each is not loss
        )
        pair = next(filter(None, pairs), None) if is_in_helper else None
        return (
            f"the loss of {self._problem.at(pair[0].line if pair else loss.call.site.place)}"
            if names.keys() - {loss}
            else "the loss"
        )

    def _variable_of(self, loss: Loss) -> str | None:
        statements = self._problem.program.statements_at(loss.call.site.place)
        given = (
            calls.receiver(call)
            for each in statements
            for call in calls.calls_of(each, "backward")
            if not call.args
        )
        return next((each for each in given if re.fullmatch(r"[\w.]+", each)), None)

    def term(self, loss: Loss, term: int) -> str:
        if len(loss.terms) == 1:
            return self.loss(loss)
        node = loss.graph.by_id[term]
        is_named = node.name and re.fullmatch(r"[\w.]+", node.name)
        frames = self._problem.program.frames(node.site)
        calling = self._problem.program.frames(loss.call.site)
        line = next((each.line for each in frames if each not in calling), node.place)
        return (
            f"`{node.name}`"
            if is_named
            else f"the term of {self.loss(loss)} from {self._problem.at(line)}"
        )

    def grouped(self, links: Iterable[Link]) -> list[tuple[str, str]]:
        """Each loss with its parts. Terms are named one by one where they differ."""
        by_loss: dict[Loss, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        for link in links:
            by_loss[link.loss][link.term].add(link.leaf)
        found = []
        for loss in (each for each in self._problem.training.losses if each in by_loss):
            terms, reach = by_loss[loss], loss.reach()
            leaves = set().union(*terms.values())
            if all(terms.get(term, set()) == reach[term] & leaves for term in reach):
                found.append((self.loss(loss), self.parts(leaves)))
            else:
                found += [
                    (self.term(loss, term), self.parts(terms[term])) for term in sorted(terms)
                ]
        return list(dict.fromkeys(found))

    def training(self, links: Collection[Link]) -> tuple[str, ...]:
        """What trains what, with one sentence for each loss and optimizer."""
        optimizers, said = self._problem.boundary.crash.optimizers, []
        known = self._problem.lookup.names
        # What `autograd.grad` returns reaches no optimizer by itself.
        links = [each for each in links if each.loss.call.kind == "backward"]
        for optimizer in optimizers:
            name = f"`{known[optimizer.key]}`" if optimizer.key in known else "an optimizer"
            own = (each for each in links if each.leaf in optimizer.leaves)
            said += [
                f"{capital(loss)} trains {parts}, through {name}."
                for loss, parts in self.grouped(own)
            ]
        free = (each for each in links if not any(each.leaf in held.leaves for held in optimizers))
        return (
            *said,
            *(f"{capital(loss)} gives {parts} a gradient." for loss, parts in self.grouped(free)),
        )


def capital(words: str) -> str:
    return words[:1].upper() + words[1:]
