"""Give local variables one-letter names, and drop docstrings and the annotations of functions."""

import ast
import itertools
import re
import string
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Renaming = dict[str, str]

# Any other decorator may read the function's signature or source, as triton.jit and custom_op do.
PLAIN_DECORATORS = {
    *("property", "cached_property", "staticmethod", "classmethod", "dataclass", "contextmanager"),
    *("cache", "lru_cache", "no_grad", "enable_grad", "inference_mode"),
}


def shorten_functions(tree: ast.Module) -> None:
    _Shortener(_names_passed_by_keyword(tree), _functions_called_only_here(tree)).visit(tree)


def has_plain_decorators(node: ast.AST) -> bool:
    for decorator in getattr(node, "decorator_list", ()):
        named = decorator.func if isinstance(decorator, ast.Call) else decorator
        if getattr(named, "attr", getattr(named, "id", None)) not in PLAIN_DECORATORS:
            return False
    return True


def _names_passed_by_keyword(tree: ast.AST) -> set[str]:
    """Return the parameter names that a call may use: as `name=`, in `**{"name": x}`, or inside a string."""
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and node.arg:
            names.add(node.arg)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.update(re.findall(r"\b(\w+) ?=", node.value, re.ASCII), [node.value])
    return names


def _functions_called_only_here(tree: ast.Module) -> set[ast.AST]:
    """Return the functions whose callers are all in the program.

    That leaves out lambdas, functions that are passed as values, and the methods of a class with a base.
    A library may call those by keyword, as torch calls `setup_context(ctx=...)`.
    """
    nodes = list(ast.walk(tree))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    values = [node for node in nodes if isinstance(node, ast.Name | ast.Attribute) and node not in called]
    passed = {node.id if isinstance(node, ast.Name) else node.attr for node in values}
    inherited = {
        part for node in nodes if isinstance(node, ast.ClassDef) and node.bases for part in node.body
    }
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    return {node for node in functions if node.name not in passed and node not in inherited}


class _Shortener(ast.NodeVisitor):
    """Rewrite a tree in place. `renaming` holds the new name of each local variable that is in scope."""

    def __init__(self, keywords: set[str], called_only_here: set[ast.AST]) -> None:
        self.keywords, self.called_only_here = keywords, called_only_here
        self.renaming: Renaming = {}

    def visit_Module(self, node: ast.Module | ast.ClassDef) -> None:
        _drop_docstring(node)
        self.generic_visit(node)

    visit_ClassDef = visit_Module

    def visit_FunctionDef(self, node: Function) -> None:
        parameters = [part for part in ast.iter_child_nodes(node.args) if isinstance(part, ast.arg)]
        if not isinstance(node, ast.Lambda):
            _drop_docstring(node)
            if has_plain_decorators(node):
                node.returns = None
                for parameter in parameters:
                    parameter.annotation = None
        if not _can_rename_inside(node):
            self.generic_visit(node)
            return
        defaults = [value for value in node.args.defaults + node.args.kw_defaults if value]
        for outside in defaults + getattr(node, "decorator_list", []):
            self.visit(outside)
        body = node.body if isinstance(node.body, list) else [node.body]
        variables, fixed = _find_bindings(body)
        names = [parameter.arg for parameter in parameters]
        by_keyword = self.keywords & set(names) if node in self.called_only_here else set(names) - {"self"}
        outer = self._enter_scope(node, names + variables, fixed | by_keyword)
        for parameter in parameters:
            parameter.arg = self.renaming[parameter.arg]
        for statement in body:
            self.visit(statement)
        self.renaming = outer

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ListComp(self, node: Comprehension) -> None:
        first = node.generators[0]
        self.visit(first.iter)  # Python evaluates the first iterable outside the comprehension's scope.
        iterable, first.iter = first.iter, ast.Constant(None)
        variables, _ = _find_bindings([generator.target for generator in node.generators])
        outer = self._enter_scope(node, variables, set())
        self.generic_visit(node)
        self.renaming, first.iter = outer, iterable

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Name(self, node: ast.Name) -> None:
        node.id = self.renaming.get(node.id, node.id)

    def visit_Nonlocal(self, node: ast.Nonlocal) -> None:
        node.names = [self.renaming.get(name, name) for name in node.names]

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        node.name = node.name and self.renaming.get(node.name, node.name)
        self.generic_visit(node)

    def _enter_scope(self, scope: ast.AST, variables: list[str], fixed: set[str]) -> Renaming:
        """Give each variable a name that `scope` does not use yet. Return the renaming outside the scope."""
        outer = self.renaming
        used = {getattr(node, key, None) for node in ast.walk(scope) for key in ("id", "arg", "name")}
        taken = used | fixed | {short for name, short in outer.items() if name in used}
        fresh = (name for name in _short_names() if name not in taken)
        own = {name: next(fresh) for name in dict.fromkeys(variables) if name not in fixed}
        self.renaming = outer | own | {name: name for name in fixed}
        for name in _declared_nonlocal(scope):
            self.renaming[name] = outer.get(name, name)
        return outer


def _short_names() -> Iterator[str]:
    for round_number in itertools.count():
        yield from (f"{letter}{round_number or ''}" for letter in string.ascii_letters)


def _drop_docstring(node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> None:
    while ast.get_docstring(node, clean=False) is not None:
        node.body = node.body[1:] or [ast.Pass()]


def _can_rename_inside(function: Function) -> bool:
    """Return False for a function that binds or looks up names in a way that the renaming does not follow."""
    for node in ast.walk(function):
        if isinstance(node, ast.ClassDef | ast.Global | ast.Match) or not has_plain_decorators(node):
            return False
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            called = node.func.id
            if called in ("locals", "eval", "exec") or (called in ("vars", "dir") and not node.args):
                return False
    return True


def _own_nodes(nodes: list) -> Iterator[ast.AST]:
    """Yield the nodes of one scope in source order, without the variables of the scopes inside it."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _own_nodes([node.iter, *node.ifs])
        elif not isinstance(node, Function):
            yield from _own_nodes(list(ast.iter_child_nodes(node)))


def _find_bindings(body: list) -> tuple[list[str], set[str]]:
    """Return a scope's variables, and the names that its `def` and `import` statements bind."""
    variables, fixed = [], set()
    for node in _own_nodes(body):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            variables.append(node.id)
        elif isinstance(node, ast.ExceptHandler) and node.name:
            variables.append(node.name)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            fixed.add(node.name)
        elif isinstance(node, ast.alias):
            fixed.add(node.asname or node.name.partition(".")[0])
    return variables, fixed


def _declared_nonlocal(scope: ast.AST) -> list[str]:
    body = scope.body if isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef) else []
    return [name for node in _own_nodes(body) if isinstance(node, ast.Nonlocal) for name in node.names]
