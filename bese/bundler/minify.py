"""Shorten a program without changing what it does.

Comments, docstrings and the annotations of functions are dropped. Variables, constants and most functions get
short names. Classes, attributes and keyword arguments keep theirs, and so does what a user's model imports.

`record check` minifies a record's source again to compare it with the packed file. So these rules, and those
of `local_names.py`, are part of the packed format: a change to them needs a new format version.
"""

import ast
import itertools
import re
import string

from bese.bundler.local_names import has_plain_decorators, shorten_functions

KEPT_NAMES = {"MODEL_SOURCE"}  # `record pack` finds a user's model by this name.


def minify(source: str) -> str:
    """Return the short form of a program.

    >>> print(minify("def double(number: int) -> int:\\n    return 2 * number  # twice"))
    def double(a):
     return 2 * a
    """
    tree = ast.parse(source)
    shorten_functions(tree)
    _shorten_global_names(tree)
    return write_program(tree)


def write_program(tree: ast.AST) -> str:
    """Return the text of `tree` in a form that Python 3.11 and later can read. The tree is changed."""
    text = ast.unparse(_FStringWriter().visit(tree))
    return "\n".join(_indent_by_one_space(line) for line in text.split("\n") if line)


def _indent_by_one_space(line: str) -> str:
    code = line.lstrip(" ")
    depth = (len(line) - len(code)) // 4
    return " " * depth + code


def _shorten_global_names(tree: ast.Module) -> None:
    """Rename the top-level functions and constants whose names have no other use in the program."""
    nodes = list(ast.walk(tree))
    functions = [
        node for node in tree.body if isinstance(node, ast.FunctionDef) and has_plain_decorators(node)
    ]
    targets = [target for node in tree.body if isinstance(node, ast.Assign) for target in node.targets]
    names = [node.name for node in functions] + [node.id for node in targets if isinstance(node, ast.Name)]
    kept = KEPT_NAMES.union(*map(_other_uses, set(nodes).difference(functions)))
    # No builtin is in capitals or has an underscore inside, so none is renamed by mistake.
    names = [name for name in names if (name.isupper() or "_" in name) and not name.endswith("_")]
    variables = [node for node in nodes if isinstance(node, ast.Name)]
    taken = kept | {node.id for node in variables} | {node.name for node in functions}
    spellings = itertools.product(
        ["", *string.ascii_uppercase], string.ascii_uppercase, string.ascii_lowercase
    )
    fresh = (name for name in map("".join, spellings) if name not in taken)
    renaming = dict(zip(dict.fromkeys(name for name in names if name not in kept), fresh, strict=False))
    for function in functions:
        function.name = renaming.get(function.name, function.name)
    for variable in variables:
        variable.id = renaming.get(variable.id, variable.id)


def _other_uses(node: ast.AST) -> list[str]:
    """Return the names that `node` binds or may look up in another way than as a plain variable."""
    if isinstance(node, ast.Constant):
        text = node.value if isinstance(node.value, str) else ""
        return re.findall(r"\w+", text) if "import " in text else [text]
    if isinstance(node, ast.Global | ast.Nonlocal):
        return node.names
    if isinstance(node, ast.ClassDef):
        assignments = [part for part in node.body if not isinstance(part, ast.FunctionDef)]
        parts = [inner for part in assignments for inner in ast.walk(part) if isinstance(inner, ast.Name)]
        return [node.name, *(part.id for part in parts if isinstance(part.ctx, ast.Store))]
    return [name for key in ("name", "asname", "arg", "rest") if (name := getattr(node, key, None))]


class _FStringWriter(ast.NodeTransformer):
    """Write f-strings out here, because `ast.unparse` of Python 3.12 nests quotes that 3.11 cannot read."""

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.Name:
        expressions: list[str] = []
        text = self._write_parts(node, expressions)
        quote = next((mark for mark in ('"', '"""') if mark not in "".join(expressions)), "'''")
        return ast.Name(f"f{quote}{text}{quote}")

    def _write_parts(self, node: ast.AST, expressions: list[str]) -> str:
        if isinstance(node, ast.JoinedStr):
            return "".join(self._write_parts(part, expressions) for part in node.values)
        if isinstance(node, ast.FormattedValue):
            expression = ast.unparse(self.visit(node.value))
            if isinstance(node.value, ast.Lambda) or expression.startswith("{"):
                expression = f"({expression})"
            expressions.append(expression)
            conversion = "" if node.conversion < 0 else f"!{chr(node.conversion)}"
            spec = f":{self._write_parts(node.format_spec, expressions)}" if node.format_spec else ""
            return f"{{{expression}{conversion}{spec}}}"
        assert isinstance(node, ast.Constant)
        escaped = str(node.value).encode("unicode_escape").decode()
        return escaped.replace('"', '\\"').replace("{", "{{").replace("}", "}}")
