"""Works out which statements must run after an edit, so that the kernel keeps everything else.

The unit is a statement at the top of a cell, and not the cell, which may also build a model or
load its weights. A statement that builds a model, or trains one, never runs again.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable

from backward_twice.analysis.source import calls
from backward_twice.analysis.source.editing import need
from backward_twice.analysis.source.program import Program
from backward_twice.analysis.source.syntax import FUNCTIONS, LOOPS, Statement
from backward_twice.model.edits import opcodes
from backward_twice.model.evidence import Evidence, FileText
from backward_twice.model.findings import Fix
from backward_twice.model.graphs import Graph
from backward_twice.model.lines import CallStack, SourceLine
from backward_twice.repair.live import history
from backward_twice.repair.live.history import DEFINITIONS, binds, changes, mentions


class _WithoutCuts(ast.NodeTransformer):
    """A tensor that exists can lose its graph in place, so such an edit needs no new run."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.keywords = [each for each in node.keywords if each.arg != "retain_graph"]
        is_a_cut = isinstance(node.func, ast.Attribute) and node.func.attr == "detach"
        return getattr(node.func, "value", node) if is_a_cut else node

    def visit_With(self, node: ast.With) -> ast.AST:
        self.generic_visit(node)
        is_a_cut = ast.unparse(node.items[0]).endswith(".no_grad()") and len(node.body) == 1
        return node.body[0] if is_a_cut else node


def _essence(node: ast.stmt) -> str:
    return ast.dump(_WithoutCuts().visit(copy.deepcopy(node)))


class Plan:
    """Raises `NoSafeEditError` if the objects that exist cannot take this fix."""

    def __init__(self, evidence: Evidence, before: Program, fix: Fix, entry: SourceLine) -> None:
        self._evidence, self._before, self._fix = evidence, before, fix
        self._edits = {each.file: each for each in fix.changes}
        texts = {
            path: FileText(
                self._edits[path].after if path in self._edits else file.text, file.label
            )
            for path, file in before.files.items()
            if path in evidence.cells
        }
        self.program = Program(texts)
        self._statements = history.top_level(self.program, texts)
        self.failing = need(self._at_top(before, entry))
        line = self._moved(self.failing.line)[0]
        own = (each for each in self._statements if each.file.path == entry.file)
        self.rest = need([each for each in own if each.last >= line])
        self._earlier = [each for each in self._statements if each < self.rest[0]]
        edited = list(filter(self._is_edited, self._earlier))
        self.definitions = [each for each in edited if isinstance(each.node, DEFINITIONS)]
        need(all(map(self._suits_its_objects, self.definitions)))
        self.again = self._completed(self._needed(s for s in edited if s not in self.definitions))

    def _at_top(self, program: Program, line: SourceLine) -> Statement | None:
        statements = history.top_level(program, [line.file])
        return next((each for each in statements if each.holds(line)), None)

    def _moved(self, line: SourceLine) -> tuple[int, bool]:
        """Its number after the edit, and whether it is still there."""
        if (edit := self._edits.get(line.file)) is None:
            return line.line, True
        steps = opcodes(edit.before.split("\n"), edit.after.split("\n"))
        tag, start, _, first, last = next(s for s in steps if s[1] < line.line <= s[2])
        return (first + line.line - start if tag == "equal" else first + 1), last > first

    def _running(self, sites: Iterable[CallStack | None]) -> set[Statement]:
        """The earlier statements that were running at these sites."""
        found = set()
        for line in {each.stack[-1] for each in sites if each and each.stack}:
            number, is_there = self._moved(line)
            own = (each for each in self._earlier if each.file.path == line.file and is_there)
            found |= {each for each in own if each.first <= number <= each.last}
        return {each for each in found if not isinstance(each.node, DEFINITIONS)}

    def _versions(self, statement: Statement) -> list[ast.stmt]:
        return [each.node for each in history.top_level(self._before, [statement.file.path])]

    def _is_edited(self, statement: Statement) -> bool:
        if (edit := self._edits.get(statement.file.path)) is None:
            return False
        is_new = ast.dump(statement.node) not in map(ast.dump, self._versions(statement))
        return is_new or statement.first in edit.new_lines

    def _suits_its_objects(self, definition: Statement) -> bool:
        """An object that exists has run the old constructor, and lacks whatever a new one stores."""
        name = getattr(definition.node, "name", "")

        def constructing(nodes: Iterable[ast.stmt]) -> set[str]:
            members = (m for n in nodes if isinstance(n, ast.ClassDef) for m in n.body)
            found = (m for m in members if isinstance(m, FUNCTIONS) and m.name == "__init__")
            simple = (
                s for m in found for s in ast.walk(m) if isinstance(s, (ast.Assign, ast.Expr))
            )
            return set(map(_essence, simple))

        old = constructing(n for n in self._versions(definition) if getattr(n, "name", "") == name)
        return name not in self._evidence.classes or constructing([definition.node]) <= old

    def _must_stay(self, statement: Statement) -> bool:
        """It builds a model, or it trains one. A lone `loss.backward()` does neither."""
        binders, crash = history.latest_binders(self._earlier), self._evidence.crash
        models = binds(statement) & self._evidence.models
        recorded = (*crash.calls, *(each.call for each in crash.samples)) if crash else ()
        was_seen = statement in self._running(each.site for each in recorded)
        is_written = any(map(calls.backward_calls, statement.inside()))
        is_a_loop = any(isinstance(each.node, LOOPS) for each in statement.inside())
        trains = (was_seen or is_written) and (is_a_loop or not is_written)
        return trains or any(binders.get(each) is statement for each in models)

    def _needs_a_run(self, edited: Statement) -> bool:
        if _essence(edited.node) not in map(_essence, self._versions(edited)):
            return True
        is_enough = self._fix.cut or calls.backward_calls(edited)  # to drop the graph in place
        return (self._fix.uses_old_graph or not is_enough) and not self._must_stay(edited)

    def _needed(self, edited: Iterable[Statement]) -> set[Statement]:
        """What was edited, and what made a graph that a backward has spent and that is still wanted."""
        crash, found = self._evidence.crash, set(filter(self._needs_a_run, edited))
        need(not any(map(self._must_stay, found)))
        if crash is None or crash.graph is None:
            return found
        graphs = [crash.graph]
        # The crash has mixed its gradient with theirs, and no step has used that yet.
        stepped = max(
            (each.last_step.when for each in crash.optimizers if each.last_step), default=0
        )
        for sample in crash.samples:
            calling = {s for s in self._running([sample.call.site]) if not self._must_stay(s)}
            is_shared = not sample.graph.by_id.keys().isdisjoint(crash.graph.by_id)
            if calling & found or (calling and is_shared and sample.call.index > stepped):
                found |= calling
                graphs.append(sample.graph)
        making = self._running(site for each in graphs for site in self._wanted_sites(each))
        return found | {each for each in making if not self._must_stay(each)}

    def _wanted_sites(self, graph: Graph) -> list[CallStack | None]:
        old = frozenset() if self._fix.uses_old_graph else self._fix.old_nodes
        return [each.site for each in graph.nodes if each.id not in old and not each.leaf]

    def _completed(self, needed: set[Statement]) -> list[Statement]:
        """With what gave them values that are gone since, and with what was made from their results."""
        earlier, binders = self._earlier, history.latest_binders(self._earlier)
        known = {ast.dump(s.node) for s in history.top_level(self._before, self._before.files)}
        used = history.reach({name for each in self.rest for name in mentions(each)}, binders)
        size = -1
        while size < (size := len(needed)):
            for each in [s for s in needed if ast.dump(s.node) in known or not self._fix.cut]:
                needed |= self._sources_that_are_gone(each)
            renewed: set[str] = set()
            for each in (s for s in earlier if not isinstance(s.node, DEFINITIONS)):
                is_current = any(binders.get(name) is each for name in binds(each) & used)
                if is_current and mentions(each) & renewed and not self._must_stay(each):
                    needed.add(each)
                renewed |= changes(each) if each in needed else set()
        return sorted(needed)

    def _sources_that_are_gone(self, statement: Statement) -> set[Statement]:
        """`x = x * 2` must start from the `x` that it first had."""
        before = history.latest_binders(each for each in self._earlier if each < statement)
        since = [each for each in (*self._earlier, self.rest[0]) if not each < statement]
        own = {name for each in statement.inside() for name in each.private_names}
        turning = binds(statement) if hasattr(statement.node, "body") else set()
        gone = (mentions(statement) - own) & {name for each in since for name in changes(each)}
        found = {before[name] for name in gone & before.keys() if name not in self._evidence.models}
        found = {s for s in found if not (binds(s) <= turning and hasattr(s.node, "body"))}
        need(not any(map(self._must_stay, found)))
        return found
