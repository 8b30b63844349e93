"""The statements and scopes of a file. One pass builds them, so the cost is linear in its size."""

from __future__ import annotations

import ast
import bisect
import builtins
import itertools
import symtable
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from backward_twice.model.edits import Position
from backward_twice.model.evidence import FileText
from backward_twice.model.lines import SourceLine

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(eq=False, repr=False)
class Scope:
    """A module, a class body or a function. The cells of a notebook share one module."""

    definition: Statement | None = None  # None for a module
    bound: set[str] = field(default_factory=set)
    turning: set[str] = field(default_factory=set)  # the variables that its `for` loops assign
    declared: dict[str, type[ast.stmt]] = field(default_factory=dict)  # global or nonlocal
    imports: dict[str, str] = field(default_factory=dict)  # to the full dotted name
    statements: list[Statement] = field(default_factory=list)
    block: list[Statement] = field(default_factory=list)  # those that stand inside no other

    @property
    def name(self) -> str:
        return getattr(self.definition and self.definition.node, "name", "<module>")

    @property
    def is_class(self) -> bool:
        return self.definition is not None and isinstance(self.definition.node, ast.ClassDef)

    @cached_property
    def parameters(self) -> list[str]:
        node = self.definition.node if self.definition else None
        if not isinstance(node, FUNCTIONS):
            return []
        given = node.args
        every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
        return [each.arg for each in every if each]

    @property
    def needs_no_argument(self) -> bool:
        """Of a method that can be called again, unlike a constructor."""
        given = getattr(self.definition and self.definition.node, "args", None)
        is_free = given is not None and len(given.args) - len(given.defaults) == 1
        return is_free and self.name != "__init__"

    @property
    def method_of(self) -> tuple[str, str] | None:
        """For a method: its class, and what it calls `self`."""
        outer = self.definition.scope if self.definition else None
        if self.definition and "staticmethod" in self.definition.reads:
            return None
        return (
            (outer.name, self.parameters[0])
            if outer and outer.is_class and self.parameters
            else None
        )

    def resolve(self, name: str) -> Scope:
        """The scope whose variable this name means here. It is the module if no other binds it."""
        scope, is_global = self, self.declared.get(name) is ast.Global
        while scope.definition is not None:
            is_visible = scope is self or not scope.is_class
            if is_visible and not is_global and name in scope.bound and name not in scope.declared:
                break
            scope = scope.definition.scope
        return scope

    def dotted_name(self, expression: ast.expr) -> str:
        """`grad` is `torch.autograd.grad`, if that is how it was imported."""
        if isinstance(expression, ast.Attribute):
            return f"{self.dotted_name(expression.value)}.{expression.attr}"
        if isinstance(expression, ast.Name):
            return self.resolve(expression.id).imports.get(expression.id, expression.id)
        return "?"


@dataclass(eq=False, repr=False)
class Statement:
    file: SourceFile
    node: ast.stmt
    scope: Scope
    parent: Statement | None  # the compound statement round it, in the same scope
    block: list[Statement]  # it and its siblings
    position: int = field(default_factory=itertools.count().__next__)

    def __lt__(self, other: Statement) -> bool:
        """It stands further up in the source."""
        return self.position < other.position

    @property
    def first(self) -> int:
        decorators = getattr(self.node, "decorator_list", ())
        return min([self.node.lineno, *(each.lineno for each in decorators)])

    @property
    def last(self) -> int:
        return self.node.end_lineno or self.node.lineno

    @property
    def line(self) -> SourceLine:
        return self.file.line(self.node.lineno, self.scope.name)

    @cached_property
    def parts(self) -> list[ast.AST]:
        """All of its syntax, except for the statements inside it."""
        found: list[ast.AST] = []
        pending = list(ast.iter_child_nodes(self.node))
        while pending:
            if not isinstance(part := pending.pop(), ast.stmt):
                found.append(part)
                pending += ast.iter_child_nodes(part)
        return found

    @cached_property
    def private_names(self) -> set[str]:
        """The variables of its comprehensions and lambdas, which exist only inside those."""
        targets = (each.target for each in self.parts if isinstance(each, ast.comprehension))
        names = {
            each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)
        }
        return names | {each.arg for each in self.parts if isinstance(each, ast.arg)}

    @cached_property
    def names(self) -> list[ast.Name]:
        names = (each for each in self.parts if isinstance(each, ast.Name))
        return [each for each in names if each.id not in self.private_names]

    @property
    def calls(self) -> list[ast.Call]:
        return [each for each in self.parts if isinstance(each, ast.Call)]

    @cached_property
    def reads(self) -> dict[str, list[ast.expr]]:
        """The paths that it reads, each with its places in the statement."""
        found: dict[str, list[ast.expr]] = defaultdict(list)
        updated = self.node.target if isinstance(self.node, ast.AugAssign) else None
        for each in self.parts:
            if isinstance(each, (ast.Name, ast.Attribute, ast.Subscript)) and (
                isinstance(each.ctx, ast.Load) or each is updated
            ):
                found[ast.unparse(each)].append(each)
        return dict(found)

    def ancestors(self) -> Iterator[Statement]:
        """Itself, and then the statements round it."""
        current: Statement | None = self
        while current:
            yield current
            current = current.parent

    def contains(self, other: Statement) -> bool:
        return any(each is self for each in other.ancestors())

    def holds(self, line: SourceLine) -> bool:
        return line.file == self.file.path and self.first <= line.line <= self.last

    def inside(self) -> list[Statement]:
        """Itself and the statements in it, in order."""
        every = self.scope.statements
        later = (every[n] for n in range(bisect.bisect_left(every, self), len(every)))
        return list(itertools.takewhile(self.contains, later))

    def later_siblings(self) -> list[Statement]:
        return self.block[self.block.index(self) + 1 :]

    def above(self) -> list[Statement]:
        """What runs before it in its function: its earlier siblings, and those of its ancestors."""
        earlier = (outer.block[: outer.block.index(outer)] for outer in self.ancestors())
        return [each for block in earlier for each in reversed(block)]

    def beside(self, other: Statement) -> Statement:
        """The outermost statement that holds this one and not the other."""
        return [self, *(each for each in self.ancestors() if not each.contains(other))][-1]


class SourceFile:
    """Raises `SyntaxError`, `ValueError` or `RecursionError` for text that Python cannot parse."""

    def __init__(self, path: str, text: FileText, module: Scope) -> None:
        self.path, self.text, self.label = path, text.text, text.label
        self.original, self.stored, self.package = text, text.stored, text.package
        self.lines = text.text.split("\n")
        self.statements: list[Statement] = []
        self._on_line: dict[int, list[Statement]] = defaultdict(list)
        self.tree = parse(text.text)
        self._add_block(self.tree.body, module, None)

    def _add_block(self, nodes: list[ast.stmt], scope: Scope, parent: Statement | None) -> None:
        block = [] if parent else scope.block
        for node in nodes:
            statement = Statement(self, node, scope, parent, block)
            for each in (block, scope.statements, self.statements):
                each.append(statement)
            _note_bindings(statement)
            bodies = list(_bodies(node))
            head_end = max(bodies[0][0].lineno - 1, node.lineno) if bodies else statement.last
            for number in range(statement.first, head_end + 1):
                self._on_line[number].append(statement)
            if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                inner = Scope(statement)
                inner.bound.update(inner.parameters)
                self._add_block(node.body, inner, None)
            else:
                for body in bodies:
                    self._add_block(body, scope, statement)

    @cached_property
    def unknown_names(self) -> set[str]:
        return unknown_names(self.text)

    def statements_on(self, number: int) -> list[Statement]:
        """There are several after a semicolon, or after the colon of a compound statement."""
        return self._on_line.get(number, [])

    def line(self, number: int, function: str) -> SourceLine:
        return SourceLine(self.path, number, function, self.lines[number - 1].rstrip(), self.label)

    def span(self, node: ast.expr | ast.stmt | ast.keyword) -> tuple[Position, Position]:
        def position(line: int, offset: int) -> Position:
            # The parser counts bytes.
            return Position(line, len(self.lines[line - 1].encode()[:offset].decode()))

        stop = position(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return position(node.lineno, node.col_offset), stop

    def text_of(self, node: ast.expr | ast.stmt) -> str:
        start, stop = self.span(node)
        lines = self.lines[start.line - 1 : stop.line]
        lines[-1] = lines[-1][: stop.column]
        return "\n".join(lines)[start.column :]


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given them already, when it ran the file
        return ast.parse(text)


def unknown_names(text: str) -> set[str]:
    """The global names that some code uses and never binds. It raises if the code does not compile."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compile(text, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        module = symtable.symtable(text, "", "exec")
    tables = [module]
    for table in tables:
        tables += table.get_children()
    names = [
        each
        for table in tables
        for each in table.get_symbols()
        if table is module or each.is_global()
    ]
    bound = {each.get_name() for each in names if each.is_assigned() or each.is_imported()}
    return {each.get_name() for each in names} - bound - vars(builtins).keys()


def _bodies(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for _, value in ast.iter_fields(node):
        if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
            yield value
        elif isinstance(value, list):
            for each in value:
                if isinstance(each, (ast.ExceptHandler, ast.match_case)):
                    yield each.body


def _note_bindings(statement: Statement) -> None:
    node, scope = statement.node, statement.scope
    scope.bound.update(each.id for each in statement.names if isinstance(each.ctx, ast.Store))
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        scope.bound.add(node.name)
    elif isinstance(node, ast.For):
        scope.turning.update(
            each.id for each in ast.walk(node.target) if isinstance(each, ast.Name)
        )
    elif isinstance(node, (ast.Global, ast.Nonlocal)):
        scope.declared.update(dict.fromkeys(node.names, type(node)))
    elif isinstance(node, (ast.Import, ast.ImportFrom)):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            scope.imports[alias.asname or top] = package + (alias.name if alias.asname else top)
            scope.bound.add(alias.asname or top)
