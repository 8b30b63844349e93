"""The user's program: its source, and the statements that a recorded stack ran through."""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

from backward_twice.analysis.source import calls, editing
from backward_twice.analysis.source.editing import need
from backward_twice.analysis.source.paths import first_name, is_attribute, last_name
from backward_twice.analysis.source.stores import Store, stores_of
from backward_twice.analysis.source.syntax import (
    COMPREHENSIONS,
    FUNCTIONS,
    LOOPS,
    Scope,
    SourceFile,
    Statement,
)
from backward_twice.model.edits import FileChange, SourceEdit
from backward_twice.model.evidence import FileText
from backward_twice.model.lines import CallStack, SourceLine, is_cell


class Program:
    def __init__(self, texts: Mapping[str, FileText]) -> None:
        self.files: dict[str, SourceFile] = {}
        notebook = Scope()
        for path, text in texts.items():
            # It may have been edited since it ran, or be a cell with magics.
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                module = notebook if is_cell(text.label) else Scope()
                self.files[path] = SourceFile(path, text, module)
        self.statements = [each for file in self.files.values() for each in file.statements]
        self._frames: dict[CallStack | None, list[Statement]] = {}

    def statements_at(self, line: SourceLine | None) -> list[Statement]:
        file = self.files.get(line.file) if line else None
        return file.statements_on(line.line) if file and line else []

    def statement_at(self, line: SourceLine | None) -> Statement | None:
        """Of several on one line, the one that calls backward, or else the first simple one."""
        return min(
            self.statements_at(line),
            key=lambda each: (not calls.backward_calls(each), hasattr(each.node, "body")),
            default=None,
        )

    def frames(self, stack: CallStack | None) -> list[Statement]:
        """The statement that each frame was running, outermost first."""
        if stack not in self._frames:
            found = (self.statement_at(line) for line in reversed(stack.stack if stack else ()))
            # A comprehension has a frame too.
            self._frames[stack] = [each for each, _ in itertools.groupby(found) if each]
        return self._frames[stack]

    def running(self, stacks: Iterable[CallStack | None]) -> list[Statement]:
        """The statements of all their frames."""
        return list(dict.fromkeys(each for stack in stacks for each in self.frames(stack)))

    def parting(
        self, one: CallStack | None, other: CallStack | None
    ) -> tuple[Statement, Statement] | None:
        """The outermost function in which two stacks are at different statements."""
        theirs = {each.scope: each for each in reversed(self.frames(other))}
        pairs = ((each, theirs.get(each.scope, each)) for each in self.frames(one))
        return next((pair for pair in pairs if pair[0] is not pair[1]), None)

    def loops_around(self, stack: CallStack | None) -> list[Statement]:
        """Innermost first, through the callers too."""
        return [
            each
            for frame in reversed(self.frames(stack))
            for each in frame.ancestors()
            if isinstance(each.node, LOOPS) or _repeats_a_backward(each)
        ]

    def runs_in(self, stack: CallStack | None, statement: Statement) -> bool:
        return any(map(statement.contains, self.frames(stack)))

    @cached_property
    def _stores(self) -> dict[str, list[Store]]:
        found = defaultdict(list)
        for store in (store for each in self.statements for store in stores_of(each)):
            found[_key(store.path)].append(store)
        return found

    def stores(self, path: str, scope: Scope | None = None) -> list[Store]:
        """Of any attribute with this path's last name, or of the variable that it means in `scope`."""
        name = first_name(path)
        return [
            each
            for each in self._stores.get(_key(path), ())
            if is_attribute(path)
            or scope is None
            or each.statement.scope.resolve(name) is scope.resolve(name)
        ]

    @cached_property
    def _readers(self) -> dict[str, list[Statement]]:
        found = defaultdict(list)
        for each in self.statements:
            for key in set(map(_key, each.reads)):
                found[key].append(each)
        return found

    def readers(self, path: str, scope: Scope | None = None) -> list[Statement]:
        """As for `stores`."""
        name = first_name(path)
        return [
            each
            for each in self._readers.get(_key(path), ())
            if is_attribute(path)
            or scope is None
            or each.scope.resolve(name) is scope.resolve(name)
        ]

    @cached_property
    def functions(self) -> dict[str, list[Scope]]:
        """The functions and methods of each name."""
        found = defaultdict(list)
        for scope in dict.fromkeys(each.scope for each in self.statements):
            if scope.definition and isinstance(scope.definition.node, FUNCTIONS):
                found[scope.name].append(scope)
        return dict(found)

    @cached_property
    def classes(self) -> set[str]:
        return {each.node.name for each in self.statements if isinstance(each.node, ast.ClassDef)}

    def methods_of(self, classes: Iterable[str]) -> list[Scope]:
        """Those of an object's own class come before those of its bases."""
        scopes = [each for named in self.functions.values() for each in named if each.method_of]
        return [each for name in classes for each in scopes if need(each.method_of)[0] == name]

    def attempt(self, *ways: Iterable[SourceEdit]) -> tuple[FileChange, ...]:
        """The changes of the first way that is safe. Each way is a generator, so it runs only here."""
        for edits in ways:
            with contextlib.suppress(editing.NoSafeEditError):
                return editing.changes_from(self.files, edits)
        return ()


def _key(path: str) -> str:
    return "." * is_attribute(path) + last_name(path)


def carried_by(loop: Statement) -> set[str]:
    """The variables that a loop reads before it assigns them, and so takes from one turn to the next."""
    target = getattr(loop.node, "target", ast.Pass())
    written = {each.id for each in ast.walk(target) if isinstance(each, ast.Name)}
    read: set[str] = set()
    changed: set[str] = set()
    for statement in loop.inside()[1:]:
        read |= statement.reads.keys() - written
        written |= {name.id for name in statement.names if isinstance(name.ctx, ast.Store)}
        changed |= {each.path for each in stores_of(statement)}
    return read & (written | changed)


def _repeats_a_backward(statement: Statement) -> bool:
    repeated = (each for each in statement.parts if isinstance(each, COMPREHENSIONS))
    inside = {part for each in repeated for part in ast.walk(each)}
    return not inside.isdisjoint(calls.backward_calls(statement))
