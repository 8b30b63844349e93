"""The cells that have run, as one program whose statements stand in the order in which they ran."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from backward_twice.analysis.source.paths import first_name, is_attribute, steps_of
from backward_twice.analysis.source.program import Program
from backward_twice.analysis.source.stores import Store, written_by
from backward_twice.analysis.source.syntax import FUNCTIONS, Statement
from backward_twice.model.evidence import Evidence, FileText
from backward_twice.model.lines import CallStack

DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
_OUR_BLOCKS = ("backward_twice.expect_error", "backward_twice.watch")


def top_level(program: Program, files: Iterable[str]) -> list[Statement]:
    statements = (
        s for each in files if each in program.files for s in program.files[each].statements
    )
    return [
        each
        for each in statements
        if not (each.scope.definition or _is_a_frame(each))
        and all(map(_is_a_frame, [*each.ancestors()][1:]))
    ]


def _is_a_frame(statement: Statement) -> bool:
    """A block that adds nothing in a notebook, so that its statements count one by one."""
    if isinstance(node := statement.node, ast.If):
        return ast.unparse(node.test) == "__name__ == '__main__'" and not node.orelse
    called = (
        getattr(each.context_expr, "func", each.context_expr) for each in getattr(node, "items", ())
    )
    return isinstance(node, ast.With) and all(
        statement.scope.dotted_name(n) in _OUR_BLOCKS for n in called
    )


def binds(statement: Statement) -> set[str]:
    """The global variables that it assigns, defines or imports."""
    found = set()
    for each in statement.inside():
        found |= {name.id for name in each.names if isinstance(name.ctx, ast.Store)}
        if isinstance(each.node, DEFINITIONS):
            found.add(each.node.name)
        elif isinstance(each.node, (ast.Import, ast.ImportFrom)):
            found |= {(n.asname or n.name).partition(".")[0] for n in each.node.names}
    return found


def changes(statement: Statement) -> set[str]:
    """Also the variables into whose objects it stores."""
    return binds(statement) | set(map(first_name, written_by(statement)))


def mentions(statement: Statement) -> set[str]:
    """The names that it reads, also in the functions that it defines."""
    parts = list(ast.walk(statement.node))
    updated = {each.target for each in parts if isinstance(each, ast.AugAssign)}
    names = (each for each in parts if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Load) or each in updated}


def latest_binders(statements: Iterable[Statement]) -> dict[str, Statement]:
    return {name: each for each in statements for name in binds(each)}


def reach(names: Iterable[str], binders: Mapping[str, Statement]) -> set[str]:
    """These names, and all that their values were made from."""
    found, pending = set(names), list(names)
    while pending:
        binder = binders.get(pending.pop())
        new = mentions(binder) - found if binder else set()
        found |= new
        pending += new
    return found


def _inputs(statement: Statement) -> set[str]:
    """The global variables that it reads before it assigns them."""
    read, assigned = set[str](), set[str]()
    for each in statement.inside():
        read |= {name.id for name in each.names if name.id in each.reads} - assigned
        assigned |= {name.id for name in each.names if isinstance(name.ctx, ast.Store)}
    return read


def _inputs_of_bodies(statement: Statement) -> Iterator[str]:
    """The global variables that its functions and classes read."""
    for each in statement.file.statements:
        if each.scope.definition and statement.first <= each.first <= statement.last:
            names = (name.id for name in each.names if name.id in each.reads)
            yield from (name for name in names if not each.scope.resolve(name).definition)


def _drawn_on(statements: list[Statement], files: set[str]) -> set[str]:
    """These files, and the cells whose values they read."""
    binders: dict[str, list[Statement]] = {}
    for each in statements:
        for name in binds(each):
            binders.setdefault(name, []).append(each)
    pending = [each for each in statements if each.file.path in files]
    found = set(pending)
    while pending:
        reader = pending.pop()
        # A function reads when it is called, and a cell that has run again stands after its readers.
        new = {binders[name][-1] for name in _inputs_of_bodies(reader) if name in binders}
        for name in _inputs(reader) & binders.keys():
            new.add(max((s for s in binders[name] if s < reader), default=binders[name][-1]))
        pending += new - found
        found |= new
    return files | {each.file.path for each in found}


def _old_versions(evidence: Evidence, statements: list[Statement]) -> set[str]:
    """The cells that called backward before the failing graph began, and have left no variable."""
    if (crash := evidence.crash) is None:
        return set()
    nodes = [each for each in (crash.graph.nodes if crash.graph else ()) if not each.leaf]
    sites: set[CallStack | None] = {crash.site, *(each.site for each in crash.cuts)}
    sites |= {site for each in nodes for site in each.sites}
    sites |= {site for each in evidence.symptoms for site in (each.made, each.seen)}
    stacks = [each.stack for each in sites if each and each.stack]
    running = {each[-1].file for each in stacks}
    earlier = set(itertools.takewhile(lambda each: each not in running, evidence.cells))
    calls = (*crash.calls, *(each.call for each in crash.samples))
    calling = {line.file for each in calls for line in each.site.stack[-1:]}
    used = {line.file for each in stacks for line in each}
    used |= {each.file.path for each in latest_binders(statements).values()}
    return (earlier & calling & {each.file.path for each in statements if binds(each)}) - used


def without_old_losses(evidence: Evidence, files: Iterable[str]) -> Evidence:
    """What an old version of a cell trained is not what the program trains now."""
    if (crash := evidence.crash) is None or not evidence.cells:
        return evidence
    gone = evidence.cells.keys() - set(files)
    samples = (s for s in crash.samples if gone.isdisjoint(n.file for n in s.call.site.stack[-1:]))
    return replace(evidence, crash=replace(crash, samples=tuple(samples)))


def texts_of(evidence: Evidence) -> dict[str, FileText]:
    """The recorded files and the cells that they draw on. Old versions and other experiments stay out."""
    if not evidence.cells:
        return evidence.sources
    statements = top_level(Program(evidence.cells), evidence.cells)
    wanted = _drawn_on(statements, evidence.sources.keys() - _old_versions(evidence, statements))
    stack = evidence.crash.site.stack if evidence.crash else ()
    last = [each.file for each in stack[-1:] if each.file in evidence.cells]
    order = [*(each for each in evidence.cells if each in wanted and each not in last), *last]
    modules = {file: text for file, text in evidence.sources.items() if file not in evidence.cells}
    return modules | {each: evidence.cells[each] for each in order}


def redefined(evidence: Evidence) -> list[tuple[Statement, Statement]]:
    """Each class or function that ran in the failing graph, and a later cell's version of it."""
    program, graph = Program(evidence.cells), evidence.crash.graph if evidence.crash else None
    statements = top_level(program, evidence.cells)
    lines = {line for n in (graph.nodes if graph else ()) if n.site for line in n.site.stack}
    definitions = [each for each in statements if isinstance(each.node, DEFINITIONS)]
    latest = latest_binders(definitions)
    pairs = ((each, latest[name]) for each in definitions for name in binds(each))
    return [
        (old, new)
        for old, new in pairs
        if ast.dump(old.node) != ast.dump(new.node) and any(map(old.holds, lines))
    ]


def site_in_source(program: Program, path: str) -> CallStack | None:
    """For a tensor that nothing recorded: the statement that has given it this name, if that is clear."""
    name = "".join(steps_of(path)[: 1 if not is_attribute(path) else None])
    stores = [each for each in program.stores(name) if _computes(each)]
    if not is_attribute(path):
        stores = [each for each in stores if not each.statement.scope.definition][-1:]
    return CallStack((stores[0].statement.line,)) if len(stores) == 1 else None


def _computes(store: Store) -> bool:
    return not isinstance(store.value, ast.Constant)
