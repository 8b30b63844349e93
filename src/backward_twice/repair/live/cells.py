"""Gives each fix of a finding the cell that applies it to a running notebook."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import textwrap
from collections.abc import Mapping
from dataclasses import replace

from backward_twice.analysis.source.editing import NoSafeEditError, need
from backward_twice.analysis.source.paths import first_name
from backward_twice.analysis.source.program import Program
from backward_twice.analysis.source.syntax import Statement
from backward_twice.analysis.wording import joined
from backward_twice.model.edits import FileChange
from backward_twice.model.evidence import Evidence
from backward_twice.model.findings import Finding, Fix
from backward_twice.model.lines import SourceLine
from backward_twice.model.live import NextCell
from backward_twice.repair.live import history
from backward_twice.repair.live.history import DEFINITIONS
from backward_twice.repair.live.planning import Plan

MAX_FIXES = 6


def entry_of(evidence: Evidence) -> SourceLine | None:
    """The line at the top of a cell that was running when the problem showed."""
    crash = evidence.crash
    sites = [crash.site] if crash else [each.seen or each.made for each in evidence.symptoms]
    lines = (line for each in sites if each for line in each.stack[-1:])
    return next((each for each in lines if each.file in evidence.cells), None)


def with_cells(finding: Finding, evidence: Evidence, program: Program) -> Finding:
    if (entry := entry_of(evidence)) is None:
        return finding
    stale = history.redefined(evidence)
    is_leftover = finding.cause == "left_from_crash"
    inherited = {getattr(old.node, "name", ""): old.file.path for old, _ in stale if is_leftover}

    def with_cell(fix: Fix) -> Fix:
        """Of the ways to write it, one that stays inside the notebook is best."""
        ways = [each for each in (fix, *fix.other_ways) if each.changes or is_leftover]
        for way in sorted(ways, key=lambda w: any(c.file not in evidence.cells for c in w.changes)):
            with contextlib.suppress(NoSafeEditError):
                plan = Plan(evidence, program, way, entry)
                return replace(way, cell=_cell(plan, way, evidence, finding, inherited))
        return fix

    remarks = [
        f"`{getattr(old.node, 'name', '')}` was defined again in {new.file.label}, but what crashed "
        f"still has the code of {old.file.label}."
        for old, new in stale
    ]
    fixes = (*map(with_cell, finding.fixes[:MAX_FIXES]), *finding.fixes[MAX_FIXES:])
    crash = evidence.crash
    is_unknown = finding.cause == "unknown" or not (
        any(each.changes for each in fixes) or (crash and crash.last_made)
    )
    wants_recording = bool(
        crash and is_unknown and not is_leftover and (crash.graph or not crash.last_made)
    )
    return replace(
        finding,
        wants_recording=wants_recording,
        fixes=fixes,
        remarks=(*finding.remarks, *remarks),
        cell=entry.label,
    )


def _cell(
    plan: Plan, fix: Fix, evidence: Evidence, finding: Finding, inherited: Mapping[str, str]
) -> NextCell:
    crash, modules = evidence.crash, [c for c in fix.changes if c.file not in evidence.cells]
    need(all(map(_keeps_its_definitions, modules)))
    held = {leaf for each in (crash.optimizers if crash else ()) for leaf in each.leaves}
    expected = _expected(fix, evidence, finding, held)
    own = (
        each
        for each in (crash.calls if crash else ())
        if any(map(plan.failing.holds, each.site.stack[-1:]))
    )
    bound = {name for each in plan.rest for name in history.binds(each)}
    is_global = evidence.leaves.issuperset(key for key in expected if key in held)
    edited = tuple(each.label for each in fix.changes)
    definitions = [*map(_source_of, plan.definitions)]
    statements = ["\n".join(map(_source_of, each)) for each in (plan.again, plan.rest) if each]
    token = hashlib.sha256(
        repr((plan.failing.file.label, fix.text, definitions, statements)).encode()
    )
    module = plan.rest[0].scope
    is_free = "bt" not in module.bound or module.imports.get("bt") == "backward_twice"
    nodes = crash.graph.nodes if crash and crash.graph else ()
    taken = (*plan.definitions, *plan.again, *plan.rest)
    redefined = {getattr(each.node, "name", ""): each.file.path for each in plan.definitions}
    cell = NextCell(
        text="",
        token=token.hexdigest()[:6],
        taken_from=tuple(dict.fromkeys(each.file.label for each in taken)),
        edited=edited,
        definitions={**inherited, **redefined},
        modules={each.file: each.after for each in modules},
        cut=fix.cut,
        unfinished=frozenset(each.leaf.key for each in nodes if each.leaf),
        trainable=frozenset(leaf for each in own for leaf in each.leaf_versions),
        expected=expected,
        held=frozenset(held & expected.keys()),
        crash_turn=crash.failure.call.repetition if crash and crash.failure else 1,
        rebuilds=not is_global
        or any(first_name(expected[n]) in bound for n in held & expected.keys()),
    )
    parts = [
        _comment(_heading(fix, cell))
        + ("import backward_twice as bt" if is_free else "import backward_twice"),
        *definitions,
        _comment(_about_resuming(cell, modules))
        + f'{"bt" if is_free else "backward_twice"}.resume("{cell.token}")',
        *statements,
    ]
    return replace(cell, text="\n\n".join(parts))


def _expected(fix: Fix, evidence: Evidence, finding: Finding, held: set[int]) -> dict[int, str]:
    """The leaves that the run should train, with their names."""
    crash = evidence.crash
    graphs = [crash.graph, *(each.graph for each in crash.samples)] if crash else []
    leaves = {n.leaf.key: n for each in graphs[::-1] if each for n in each.nodes if n.leaf}
    # An input that asks for its gradient is a leaf too, and a new one in each iteration.
    lasting = (
        n
        for n in map(leaves.get, fix.watched)
        if n and n.leaf and (n.leaf.is_parameter or n.leaf.key in held | evidence.leaves)
    )
    expected = {need(each.leaf).key: each.name for each in lasting if each.name}
    if fix.id == "keep_as_leaf":  # that leaf does not exist yet, so only its name is known
        expected |= dict(enumerate(finding.carried_by[:1]))
    return expected


def _heading(fix: Fix, cell: NextCell) -> list[str]:
    warnings = [f"Warning: {each}" for each in fix.check.harm]
    keeping = (
        "This code builds its own model, as it did before, so it starts from new weights."
        if cell.rebuilds
        else "This goes on with the weights and the data that you have now."
    )
    for_good = (
        f"To keep the fix, make the same edit in {joined(cell.edited)}, and delete this cell."
    )
    return [fix.text, *warnings, keeping, *[for_good] * bool(cell.edited)]


def _about_resuming(cell: NextCell, modules: list[FileChange]) -> list[str]:
    edited = [*(f"`{each}`" for each in cell.definitions), *(each.label for each in modules)]
    giving = f" Whatever already uses {joined(edited)} then gets the edited code."
    return [f"This line drops the graphs that the crash left.{giving * bool(edited)}"]


def _comment(sentences: list[str]) -> str:
    return "".join(f"# {line}\n" for each in sentences for line in textwrap.wrap(each, 86))


def _keeps_its_definitions(change: FileChange) -> bool:
    """In an imported module, only the bodies of functions can be replaced."""

    def outline(text: str) -> str:
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, DEFINITIONS[:2]) and getattr(node, "name", "") != "__init__":
                vars(node)["body"] = []
        return ast.dump(tree)

    return outline(change.before) == outline(change.after)


def _source_of(statement: Statement) -> str:
    """With the comment on its last line, unless it shares a line with another statement."""
    file = statement.file
    if any(
        each.block is statement.block and each is not statement
        for each in file.statements_on(statement.first)
    ):
        return file.text_of(statement.node)
    return textwrap.dedent("\n".join(file.lines[statement.first - 1 : statement.last]))
