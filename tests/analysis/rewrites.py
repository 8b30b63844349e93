"""Rewrites of a program that change how it is written, and not what it does."""

import ast
import builtins
import io
import itertools
import symtable
import tokenize


def _transformed(source, **visitors):
    def visiting(visitor):
        return lambda self, node: visitor(self.generic_visit(node))

    methods = {f"visit_{kind}": visiting(each) for kind, each in visitors.items()}
    tree = type("Rewriter", (ast.NodeTransformer,), methods)().visit(ast.parse(source))
    return ast.unparse(ast.fix_missing_locations(tree)) + "\n"


def _through_a_temporary(name, value):
    return ast.Assign([ast.Name(name, ast.Store())], value), ast.Name(name, ast.Load())


def decoy_names(source, random):
    """Code that never runs, and that uses the program's own names for lists."""
    stored = [
        each
        for each in ast.walk(ast.parse(source))
        if isinstance(getattr(each, "ctx", None), ast.Store)
    ]
    names = sorted({each.id for each in stored if isinstance(each, ast.Name)})
    names += sorted({f"self.{each.attr}" for each in stored if isinstance(each, ast.Attribute)})
    body = "".join(
        f"        {name} = []\n        {name}.append(rows)\n        {name} = {name} + rows\n"
        for name in names
    )
    decoy = f"class NeverBuilt:\n    def never_called(self, rows):\n{body}\n"
    return random.choice([decoy + source, f"{source}\n{decoy}"])


def other_names(source, random):
    """Each variable that is not also an attribute, a keyword or an import gets a meaningless name."""
    nodes = list(ast.walk(ast.parse(source)))
    stored = {
        each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    }
    kept = {
        getattr(each, field, None) for each in nodes for field in ("attr", "arg", "name", "asname")
    }
    names = sorted(stored - kept - set(dir(builtins)))
    new = dict(
        zip(names, (f"v{each}" for each in random.sample(range(1000), len(names))), strict=True)
    )

    def declaration(node):
        return type(node)([new.get(each, each) for each in node.names])

    return _transformed(
        source,
        Name=lambda node: ast.Name(new.get(node.id, node.id), node.ctx),
        Global=declaration,
        Nonlocal=declaration,
    )


def aliases(source, random):
    numbers = itertools.count()

    def assign(node):
        if random.random() < 0.25:
            return node
        first, node.value = _through_a_temporary(f"alias{next(numbers)}", node.value)
        return [first, node]

    return _transformed(source, Assign=assign)


def split_lines(source, random):
    """The part of a statement that is evaluated first gets a line of its own."""
    numbers = itertools.count()

    def assign(node):
        value, name = node.value, f"part{next(numbers)}"
        if isinstance(value, ast.BinOp) and isinstance(value.left, (ast.Call, ast.BinOp)):
            first, value.left = _through_a_temporary(name, value.left)
        elif isinstance(value, ast.Call) and isinstance(
            getattr(value.func, "value", None), ast.Call
        ):
            first, value.func.value = _through_a_temporary(name, value.func.value)
        else:
            return node
        return [first, node]

    return _transformed(source, Assign=assign)


def a_helper(source, random):
    def statement(node):
        call = node.value
        is_backward = isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "backward"
        if not is_backward or call.args or call.keywords:
            return node
        return ast.Expr(ast.Call(ast.Name("propagate", ast.Load()), [call.func.value], []))

    return "def propagate(quantity):\n    quantity.backward()\n" + _transformed(
        source, Expr=statement
    )


def a_class(source, random):
    """The whole program becomes the body of a method."""
    body = ast.parse(_transformed(source, Global=lambda node: ast.Nonlocal(node.names))).body
    wrapper = ast.parse(
        "class Experiment:\n    def start(experiment):\n        pass\nExperiment().start()"
    )
    wrapper.body[0].body[0].body = body
    return ast.unparse(wrapper) + "\n"


def a_second_file(source, only_classes=False):
    """The program, and a module `parts` with those of its definitions that need only imports."""
    body = ast.parse(source).body
    imports = [each for each in body if isinstance(each, (ast.Import, ast.ImportFrom))]
    own = symtable.symtable(source, "program", "exec")
    unmoved = {"__name__", *(each.get_name() for each in own.get_symbols() if each.is_assigned())}
    moved = []
    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            table = symtable.symtable(ast.unparse(node), "definition", "exec")
            if not (_globals_of(table) - {node.name}) & unmoved:
                moved.append(node)
                unmoved.discard(node.name)
    if only_classes:  # with the functions that they need
        needed = set()
        for node in reversed(moved):
            if isinstance(node, ast.ClassDef) or node.name in needed:
                needed |= {
                    node.name,
                    *_globals_of(symtable.symtable(ast.unparse(node), "", "exec")),
                }
        moved = [each for each in moved if each.name in needed]
    lines = [
        f"from parts import {each.name}" if each in moved else ast.unparse(each) for each in body
    ]
    return "\n".join([*lines, ""]), "\n".join([*map(ast.unparse, [*imports, *moved]), ""])


def _globals_of(table):
    names = {each.get_name() for each in table.get_symbols() if each.is_global()}
    return names.union(*map(_globals_of, table.get_children()))


def other_imports(source, random):
    spellings = {
        "torch.autograd.grad": ("from torch.autograd import grad as derive", "derive"),
        "torch.no_grad": ("from torch import no_grad as quietly", "quietly"),
        "nn.Parameter": ("from torch.nn import Parameter as Weight", "Weight"),
        "lru_cache": ("from functools import lru_cache as remembered", "remembered"),
    }

    def respell(node):
        spelling = spellings.get(ast.unparse(node))
        return ast.Name(spelling[1], ast.Load()) if spelling else node

    imports = "".join(f"{line}\n" for line, _ in spellings.values())
    return imports + _transformed(source, Attribute=respell, Name=respell)


def calls_over_lines(source, random):
    lines, depth, breaks = source.split("\n"), 0, []
    in_text = 0
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        kind = tokenize.tok_name[token.type]
        in_text += (kind == "FSTRING_START") - (kind == "FSTRING_END")
        if token.type == tokenize.OP and not in_text:
            depth += (token.string in "([{") - (token.string in ")]}")
            if depth and token.string in "(," and random.random() < 0.7:
                breaks.append(token.end)
    for row, column in reversed(breaks):
        lines[row - 1] = f"{lines[row - 1][:column]}\n{' ' * 16}{lines[row - 1][column:]}"
    return "\n".join(lines)


# In an order in which any of them can be combined.
REWRITES = (
    other_names,
    split_lines,
    aliases,
    a_class,
    a_helper,
    other_imports,
    decoy_names,
    calls_over_lines,
)
