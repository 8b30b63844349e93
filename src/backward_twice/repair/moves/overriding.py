"""The last resort on the caller's side: the user's file replaces one short function of the package."""

from __future__ import annotations

import ast
import textwrap

from backward_twice.analysis.source import editing
from backward_twice.analysis.source.editing import Edits, need
from backward_twice.analysis.source.program import Program
from backward_twice.analysis.source.syntax import FUNCTIONS, Statement, unknown_names
from backward_twice.model.edits import FileChange

MAX_LINES = 25  # a longer copy is more than a reader can check, and soon out of date


def replacing(program: Program, patch: tuple[FileChange, ...], entry: Statement) -> Edits:
    """`patch` edits the package, and `entry` is a statement of the user's that calls it."""
    change = need(patch[0] if len(patch) == 1 else None)
    definition = _edited_function(program, change)
    name, owner = getattr(definition.node, "name", ""), definition.scope
    last = definition.last + change.after.count("\n") - change.before.count("\n")
    code = textwrap.dedent("\n".join(change.after.split("\n")[definition.first - 1 : last]))
    parts = list(ast.walk(definition.node))
    # These mean something else outside the class or the module.
    need(not any(isinstance(n, ast.Global) or getattr(n, "id", "") == "super" for n in parts))
    need(last - definition.first < MAX_LINES and name != "__init__" and "self.__" not in code)
    module = change.label.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    theirs, mine = (each.file.statements[0].scope for each in (definition, entry))
    wanted = unknown_names(code) | ({owner.name} if owner.is_class else set())
    missing = sorted(wanted - mine.bound)
    meanings = (
        (mine.imports.get(n), theirs.imports.get(n, f"{module}.{n}")) for n in wanted & mine.bound
    )
    need(all(one and one.rpartition(".")[2] == other.rpartition(".")[2] for one, other in meanings))
    need(wanted <= theirs.bound and name not in wanted)
    own = editing.unused_name(f"edited_{name.strip('_')}", mine)
    target = f"{owner.name if owner.is_class else module}.{name}"
    need(owner.is_class or name not in mine.bound)  # the user's own import would stay the old one
    imports = (s for s in entry.file.statements if isinstance(s.node, (ast.Import, ast.ImportFrom)))
    top = [each for each in imports if each.scope is mine and not each.parent and each < entry]
    yield editing.insert_after(
        need(top)[-1],
        *[f"import {module}"] * (not owner.is_class),
        *[f"from {module} import {', '.join(missing)}"] * bool(missing),
        "",
        "# An edited copy of the package's code. Delete it when the package has this edit.",
        code.replace(f"def {name}(", f"def {own}(", 1),
        "",
        f"{target} = {own}",
    )


def _edited_function(program: Program, change: FileChange) -> Statement:
    """The method, or the function at the top of its module, that holds every edit."""
    first, last = change.edits[0].start.line, change.edits[-1].stop.line
    last -= change.edits[-1].stop.column == 0 and last > first
    around = [
        each
        for each in program.files[change.file].statements
        if isinstance(each.node, FUNCTIONS) and each.node.lineno <= first and last <= each.last
    ]
    outermost = need(around)[0]
    holder = outermost.scope.definition
    need(not (outermost.parent or (holder and (holder.parent or holder.scope.definition))))
    return outermost
