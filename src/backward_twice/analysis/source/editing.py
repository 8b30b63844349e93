"""Edits of whole statements and expressions. Where an edit would not be safe, it is refused."""

from __future__ import annotations

import ast
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from backward_twice.analysis.source.syntax import Scope, SourceFile, Statement, unknown_names
from backward_twice.model.edits import FileChange, Position, SourceEdit
from backward_twice.model.lines import is_cell

T = TypeVar("T")
Edits = Iterator[SourceEdit]
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
_JUMPS = (ast.Return, ast.Raise, ast.Break, ast.Continue)


class NoSafeEditError(Exception):
    """The fix is then given in words alone."""


def need(value: T | None) -> T:
    if not value:
        raise NoSafeEditError
    return value


def _indentation(statement: Statement) -> str | None:
    """None unless the statement has its lines to itself."""
    file = statement.file
    start, stop = file.span(statement.node)
    before, after = (
        file.lines[start.line - 1][: start.column],
        file.lines[stop.line - 1][stop.column :],
    )
    return before if not before.strip() and after.strip()[:1] in ("", "#") else None


def _insertion(statement: Statement, at: Position, text: str) -> SourceEdit:
    return SourceEdit(statement.file.path, at, at, text)


def _indented(code: str, margin: str) -> str:
    return "\n".join(line and margin + line for line in code.split("\n"))


def _unit_of(file: SourceFile) -> str:
    return next(filter(None, map(margin_of, file.statements)), "    ")


def _lines_in_strings(statement: Statement) -> set[int]:
    """Their margin may be a part of the string."""
    strings = (n for n in ast.walk(statement.node) if isinstance(n, (ast.Constant, ast.JoinedStr)))
    return {n + 1 for each in strings for n in range(each.lineno, each.end_lineno or 0)}


def under(header: str, codes: Iterable[str], file: SourceFile) -> str:
    """A compound statement, indented as the file's own are."""
    unit = _unit_of(file)
    return "\n".join([f"{header}:", *(_indented(each, unit) for each in codes)])


def insert_after(statement: Statement, *codes: str) -> SourceEdit:
    need(not isinstance(statement.node, _JUMPS))
    indent, file = _indentation(statement), statement.file
    if indent is None:
        need(not any("\n" in each for each in codes))
        return _insertion(
            statement, file.span(statement.node)[1], "".join(f"; {each}" for each in codes)
        )
    end = Position(statement.last, len(file.lines[statement.last - 1]))
    return _insertion(statement, end, "".join(f"\n{_indented(each, indent)}" for each in codes))


def insert_before(statement: Statement, *codes: str) -> SourceEdit:
    indent = _indentation(statement)
    if indent is None:
        need(not any("\n" in each for each in codes))
        start = statement.file.span(statement.node)[0]
        return _insertion(statement, start, "".join(f"{each}; " for each in codes))
    return _insertion(
        statement,
        Position(statement.first, 0),
        "".join(f"{_indented(each, indent)}\n" for each in codes),
    )


def put_under(header: str, statement: Statement) -> Edits:
    """Indent it where it stands, so that it keeps its comments and its strings."""
    need(_indentation(statement) is not None)
    yield insert_before(statement, f"{header}:")
    margin, unit = margin_of(statement), _unit_of(statement.file)
    for number in set(range(statement.first, statement.last + 1)) - _lines_in_strings(statement):
        if (line := statement.file.lines[number - 1]).strip():
            column = len(os.path.commonprefix([margin, line]))
            yield _insertion(statement, Position(number, column), unit)


def replace(statement: Statement, node: ast.expr | ast.stmt, text: str) -> SourceEdit:
    return SourceEdit(statement.file.path, *statement.file.span(node), text)


def delete_lines(file: SourceFile, first: int, last: int) -> SourceEdit:
    return SourceEdit(file.path, Position(first, 0), Position(last + 1, 0), "")


def delete(statement: Statement) -> SourceEdit:
    if _indentation(statement) is None or len(statement.block) == 1:
        return replace(statement, statement.node, "pass")
    return delete_lines(statement.file, statement.first, statement.last)


def operand(statement: Statement, node: ast.expr) -> str:
    """The text of an expression, with brackets if an operator or a method call needs them."""
    text = statement.file.text_of(node)
    return text if isinstance(node, _ATOMS) else f"({text})"


def call_method(statement: Statement, node: ast.expr, call: str) -> SourceEdit:
    return replace(statement, node, f"{operand(statement, node)}.{call}")


def set_keyword(statement: Statement, call: ast.Call, name: str, value: str) -> SourceEdit:
    need(all(each.arg for each in call.keywords))  # `**options` may hold it already
    if given := next((each for each in call.keywords if each.arg == name), None):
        return replace(statement, given.value, value)
    stop = statement.file.span(call)[1]
    before = statement.file.text_of(call)[:-1].rstrip()
    separator = "" if before.endswith("(") else " " if before.endswith(",") else ", "
    return _insertion(statement, Position(stop.line, stop.column - 1), f"{separator}{name}={value}")


def remove_keyword(statement: Statement, call: ast.Call, keyword: ast.keyword) -> SourceEdit:
    span = statement.file.span
    spans = sorted([*map(span, call.args), *map(span, call.keywords)])
    start, stop = own = span(keyword)
    if index := spans.index(own):
        start = spans[index - 1][1]
    elif spans[1:]:
        stop = spans[1][0]
    else:
        return replace(statement, call, f"{statement.file.text_of(call.func)}()")
    return SourceEdit(statement.file.path, start, stop, "")


def margin_of(statement: Statement) -> str:
    line = statement.file.lines[statement.first - 1]
    return line[: len(line) - len(line.lstrip())]


def code_of(statement: Statement, rewritten: Mapping[ast.expr, str] | None = None) -> str:
    """Its text with no margin, and with another text for some of its expressions."""
    file, parts = statement.file, set(ast.walk(statement.node))
    need(not _lines_in_strings(statement))
    start, stop = file.span(statement.node)
    others = [replace(statement, *each) for each in (rewritten or {}).items() if each[0] in parts]
    edits = [
        SourceEdit(file.path, Position(1, 0), start, ""),
        *sorted(others, key=lambda each: each.start),
        SourceEdit(file.path, stop, Position(len(file.lines), len(file.lines[-1])), ""),
    ]
    first, *rest = FileChange(file.path, file.label, file.text, tuple(edits)).after.split("\n")
    return "\n".join([first, *(each.removeprefix(margin_of(statement)) for each in rest)])


def rewrite(statement: Statement, *codes: str) -> SourceEdit:
    need(_indentation(statement) is not None)
    text = _indented("\n".join(codes), margin_of(statement))
    return replace(statement, statement.node, text.lstrip())


def children(statement: Statement, nodes: Iterable[ast.stmt]) -> list[Statement]:
    wanted = set(nodes)
    return [each for each in statement.inside() if each.node in wanted]


def unwrap(statement: Statement, kept: list[Statement]) -> SourceEdit:
    """Put one of its blocks in the place of a compound statement."""
    return rewrite(statement, *map(code_of, kept)) if kept else delete(statement)


def torch_in(scope: Scope) -> str:
    """What the code of this scope calls the package."""
    imports = {**scope.resolve("torch").imports, **scope.imports}
    return need(next((name for name, module in imports.items() if module == "torch"), None))


def unused_name(wish: str, scope: Scope) -> str:
    names = (f"{wish}{number or ''}" for number in itertools.count())
    return next(name for name in names if name not in scope.resolve(name).bound)


def changes_from(
    files: dict[str, SourceFile], edits: Iterable[SourceEdit]
) -> tuple[FileChange, ...]:
    """Refuses edits that overlap, that do not compile, or that bring a name which is not defined."""
    ordered = sorted(dict.fromkeys(edits), key=lambda each: (each.file, each.start, each.stop))
    changes = []
    for path, group in itertools.groupby(ordered, key=lambda each: each.file):
        file = files[path]
        change = FileChange(path, file.label, file.text, tuple(group), file.stored)
        need(all(one.stop <= other.start for one, other in itertools.pairwise(change.edits)))
        # A cell sees the variables of the other cells.
        elsewhere = file.statements[0].scope.bound if is_cell(file.label) else set()
        try:
            need(unknown_names(change.after) - elsewhere <= file.unknown_names)
        except SyntaxError as error:
            raise NoSafeEditError from error
        changes.append(change)
    return need(tuple(changes))
