"""Lets the repair see into the installed package that holds the old graph.

A stack has the user's own lines, and apart from them the lines of libraries. Here those of one
package join the user's, so that all the stages work as if its files were the user's too.
"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Collection
from typing import Any

from backward_twice.analysis.source import calls
from backward_twice.analysis.source.program import Program
from backward_twice.model.evidence import Crash, Evidence
from backward_twice.model.findings import Package
from backward_twice.model.lines import CallStack, SourceLine
from backward_twice.repair.boundary import boundary_of
from backward_twice.repair.moves.base import Problem


def seen_from_inside(outer: Problem, evidence: Evidence) -> Problem | None:
    """None if no library makes or uses the old tensors, or if the user's own code passes them on."""
    boundary, installed = outer.boundary, evidence.installed
    calls_backward = any(map(calls.backward_calls, boundary.calling[-1:]))
    is_named = any(
        any(outer.flow.stored_by(each, boundary.carriers[0])) for each in boundary.making
    )
    sites = (*(each.node.site for each in boundary.carriers), *boundary.use_sites)
    lines = (each.library for each in sites if each and each.library)
    packages = {installed[each.file].package for each in lines if each.file in installed}
    if not packages or (calls_backward and (is_named or outer.flow.stores)):
        return None
    texts = {file: text for file, text in installed.items() if text.package in packages}
    own = {file: each.original for file, each in outer.program.files.items()}
    inner = boundary_of(_widened(boundary.crash, texts.keys()), Program(texts | own))
    return Problem(inner) if inner else None


def _widened(crash: Crash, files: Collection[str]) -> Crash:
    copies: dict[int, Any] = {}  # stacks and calls are told apart by identity

    def copy(value: Any) -> Any:
        if isinstance(value, (str, int, frozenset, SourceLine)) or value is None:
            return value
        if id(value) not in copies:
            copies[id(value)] = rebuilt(value)
        return copies[id(value)]

    def rebuilt(value: Any) -> Any:
        if isinstance(value, CallStack):
            lines = tuple(n for n in value.whole if n in value.stack or n.file in files)
            is_inside = value.library is not None and value.library.file in files
            return CallStack(lines or value.stack, None if is_inside else value.library)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            parts = {
                each.name: copy(getattr(value, each.name)) for each in dataclasses.fields(value)
            }
            return dataclasses.replace(value, **parts)
        if isinstance(value, dict):
            return {copy(key): copy(each) for key, each in value.items()}
        return tuple(map(copy, value)) if type(value) is tuple else value

    widened: Crash = copy(crash)
    return widened


def package_of(problem: Problem, evidence: Evidence) -> Package | None:
    """Where the package keeps the tensor, or else where it makes or uses it."""
    boundary = problem.boundary
    stores = sorted(problem.flow.stores, key=lambda each: each.statement not in boundary.making)
    statements = (
        *(each.statement for each in stores),
        *boundary.making[::-1],
        *boundary.using[::-1],
    )
    statement = next((each for each in statements if each.file.package), None)
    if statement is None:
        return None
    own = {
        each.node.name
        for each in problem.program.statements
        if each.file.package and isinstance(each.node, ast.ClassDef)
    }
    holders = problem.flow.keepers if any(each.statement is statement for each in stores) else []
    names = (f"{kind}.{each.name}" for each in holders for kind in each.classes if kind in own)
    name = statement.file.package
    files = frozenset(file for file, each in evidence.installed.items() if each.package == name)
    return Package(name, evidence.versions.get(name, ""), next(names, ""), statement.line, files)
