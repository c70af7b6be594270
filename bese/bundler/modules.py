"""Find the statements of bese's modules that a program needs, by following the names that it uses."""

import ast
import copy
from dataclasses import dataclass, field
from pathlib import Path

from bese.bundler.local_names import has_plain_decorators

PACKAGE_FOLDER = Path(__file__).parent.parent
Import = ast.Import | ast.ImportFrom
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
# A statement that acts when it runs, such as one that registers a function, is filed under this name.
# It is kept whenever anything of its module is.
SIDE_EFFECTS = ""
# Python and these base classes call no method of ours by name, apart from the `__special__` ones.
KNOWN_BASES = {"NamedTuple", "Enum", "Exception", "ValueError", "RuntimeError"}


@dataclass
class Module:
    name: str
    path: str  # from the repository's root
    lines: list[str]
    tree: ast.Module
    definitions: dict[str, list[ast.stmt]] = field(default_factory=dict)  # by the name that they bind
    imports: dict[str, list[Import]] = field(default_factory=dict)  # likewise, with one name in each


class Selection:
    """This holds the statements that are needed so far. `require` adds a name and all that it uses."""

    def __init__(self, package_folder: Path = PACKAGE_FOLDER) -> None:
        self.package_folder = package_folder
        self.modules: dict[str, Module] = {}
        self.kept: set[ast.stmt] = set()  # top-level statements and methods
        self.attributes: set[str] = set()  # every word that may name a method
        self.owners: dict[str, str] = {}  # for each global name of the program, where it comes from
        self.library_imports: list[Import] = []
        self._waiting_methods: list[tuple[Module, ast.FunctionDef]] = []
        self._seen: set[tuple[str, str]] = set()

    def require(self, module_name: str, name: str) -> None:
        """Keep `name` as `from module_name import name` would give it."""
        module = self.load(module_name)
        if name not in module.definitions and name not in module.imports:
            raise ImportError(f"{module_name} defines no `{name}`; import names, not modules")
        self._keep_name(module, name)

    def add_methods(self) -> None:
        """Keep each method whose name appears in kept code. Repeat, since a kept method names others."""
        while named := [entry for entry in self._waiting_methods if entry[1].name in self.attributes]:
            self._waiting_methods = [entry for entry in self._waiting_methods if entry not in named]
            for module, method in named:
                self._keep(module, method)

    def load(self, name: str) -> Module:
        if name not in self.modules:
            self.modules[name] = _read_module(self.package_folder, name)
        return self.modules[name]

    def _keep_name(self, module: Module, name: str) -> None:
        if (module.name, name) in self._seen:
            return
        self._seen.add((module.name, name))
        for statement in module.imports.get(name, ()):
            self._follow_import(module, statement, at_top=True)
        if name in module.definitions:
            self._reserve_name(name, module.name)
            for definition in module.definitions[name] + module.definitions.get(SIDE_EFFECTS, []):
                self._keep(module, definition)

    def _keep(self, module: Module, statement: ast.stmt) -> None:
        if statement in self.kept:
            return
        self.kept.add(statement)
        optional = optional_methods(statement)
        self._waiting_methods += [(module, method) for method in optional]
        parts = [part for part in ast.iter_child_nodes(statement) if part not in optional]
        nodes = [node for part in parts for node in ast.walk(part)]
        for node in nodes:
            if isinstance(node, ast.Name):
                self.attributes.add(node.id)
                self._keep_name(module, node.id)
            elif isinstance(node, ast.Attribute):
                self.attributes.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.attributes.add(node.value)  # getattr may look it up.
            elif isinstance(node, Import):
                self._follow_import(module, node, at_top=False)

    def _follow_import(self, module: Module, statement: Import, at_top: bool) -> None:
        if is_own_import(statement):
            if isinstance(statement, ast.Import) or statement.level or any(a.asname for a in statement.names):
                raise ImportError(
                    f"{module.name}: write `{ast.unparse(statement)}` as `from bese.x import y`"
                )
            for alias in statement.names:
                self.require(statement.module or "", alias.name)
        elif at_top:
            (alias,) = statement.names
            if isinstance(statement, ast.ImportFrom):
                self._reserve_name(bound_name(alias), f"{statement.module}.{alias.name}")
            else:
                self._reserve_name(bound_name(alias), alias.name if alias.asname else bound_name(alias))
            self.library_imports.append(statement)

    def _reserve_name(self, name: str, owner: str) -> None:
        """Refuse a name that two modules define, because all modules share one namespace in the program."""
        if self.owners.setdefault(name, owner) != owner and name != "_":
            raise ImportError(f"`{name}` means one thing in {owner} and another in {self.owners[name]}")


def optional_methods(statement: ast.stmt) -> list[ast.FunctionDef]:
    """Return the methods of a class that can be left out when no code names them."""
    if not isinstance(statement, ast.ClassDef):
        return []
    if any(ast.unparse(base).rpartition(".")[2] not in KNOWN_BASES for base in statement.bases):
        return []
    methods = [
        part
        for part in statement.body
        if isinstance(part, ast.FunctionDef) and not part.name.endswith("_") and has_plain_decorators(part)
    ]
    return methods if len(methods) < len(statement.body) else methods[1:]  # A class needs a body.


def imported_libraries(statement: Import) -> list[str]:
    if isinstance(statement, ast.ImportFrom):
        return ["." if statement.level else (statement.module or "").partition(".")[0]]
    return [alias.name.partition(".")[0] for alias in statement.names]


def is_own_import(statement: ast.AST) -> bool:
    return isinstance(statement, Import) and any(
        library in ("bese", ".") for library in imported_libraries(statement)
    )


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _read_module(package_folder: Path, name: str) -> Module:
    stem = package_folder.joinpath(*name.split(".")[1:])
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    if not path.is_file():
        raise ImportError(f"there is no module {name}")
    source = path.read_text(encoding="utf-8")
    module = Module(
        name, path.relative_to(package_folder.parent).as_posix(), source.split("\n"), ast.parse(source)
    )
    has_docstring = ast.get_docstring(module.tree) is not None
    for statement in module.tree.body[1:] if has_docstring else module.tree.body:
        if isinstance(statement, Import):
            for alias in statement.names:
                single = copy.copy(statement)
                single.names = [alias]
                module.imports.setdefault(bound_name(alias), []).append(single)
        elif not (isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.unparse(statement.test)):
            names = _bound_names(statement)
            if not names or not has_plain_decorators(statement):
                names.append(SIDE_EFFECTS)
            for bound in names:
                module.definitions.setdefault(bound, []).append(statement)
    return module


def _bound_names(node: ast.AST) -> list[str]:
    """Return the global names that a top-level statement binds, also inside its `if` or `try`."""
    if isinstance(node, Definition):
        return [node.name]
    if isinstance(node, ast.alias):
        return [bound_name(node)]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    if isinstance(node, ast.comprehension | ast.Lambda):
        return []
    return [name for child in ast.iter_child_nodes(node) for name in _bound_names(child)]
