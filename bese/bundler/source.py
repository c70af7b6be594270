"""Join the trainer's files into one readable program, which runs where bese is not installed.

Each file of bese/gpt that the trainer imports goes in whole. From the rest of bese come only the top-level
statements that those files use. All share one namespace, so a name may mean only one thing.
"""

import ast
import builtins
import copy
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

from bese.bundler.requirements import find_requirements, imported_libraries
from bese.errors import InputError

PACKAGE_FOLDER = Path(__file__).parent.parent
ENTRY_MODULE = "bese.gpt.command_line"
# The files of bese/gpt stand in this order, each after whatever it imports.
ORDER = ("config", "kernels", "model", "optim", "data", "quantize", "score", "checkpoint", "checks", "train")
OPENING = '''"""Train a GPT and score it in bits per byte. `--help` lists the settings.

bese joined the files named below into this one. train_gpt.py is the same program, compressed and without
comments. `bese record check` confirms that the two agree.
"""

'''
CLOSING = """if __name__ == "__main__":
    _script = Path(__file__)
    _source = _script.with_name("train_gpt_source.py")
    sys.exit(main(_script.read_bytes(), MODEL_SOURCE, _source.read_bytes() if _source.is_file() else b""{}))
"""
NEVER_ON_IMPORT = re.compile(r"(typing\.)?TYPE_CHECKING|__name__ == '__main__'")
Import = ast.Import | ast.ImportFrom


@functools.lru_cache(maxsize=8)
def build_source(
    model_source: str = "", package_folder: Path = PACKAGE_FOLDER, token_tree: str = ""
) -> bytes:
    """Return the readable trainer. `model_source` is the text of a user's MODEL_FILE, which it then holds.

    It also holds `token_tree`, the tokenizer's merges, for a model that uses them.
    """
    program = Program(package_folder)
    program.keep_name(program.load(ENTRY_MODULE), "main")
    model_section = _add_model(program, model_source)
    sections = [_write_module(module, program.kept) for module in program.modules_in_order()]
    imports = [*program.library_imports, *ast.parse("import sys; from pathlib import Path").body]
    if token_tree:
        model_section += f"\nTOKEN_TREE = {token_tree!r}"
    closing = CLOSING.format(", TOKEN_TREE" if token_tree else "")
    parts = [OPENING + _write_imports(imports), *filter(None, sections), model_section, closing]
    return "\n\n\n".join(parts).encode()


def find_model_source(program: str) -> str:
    """Return the user's model that a program holds, or "" if it holds none."""
    for statement in ast.parse(program).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="MODEL_SOURCE")], value=ast.Constant(value=str(text))):
                return text
    return ""


# ---- Which statements the program needs ----


@dataclass
class Module:
    name: str
    path: str  # from the repository's root
    text: str
    tree: ast.Module
    # The top-level statements by the name that they bind. One that binds none is filed under "".
    statements: dict[str, list[ast.stmt]] = field(default_factory=dict)
    needs: set[str] = field(default_factory=set)  # the modules that must run before it

    @property
    def goes_in_whole(self) -> bool:
        return self.name.startswith("bese.gpt.") and not self.path.endswith("__init__.py")


class Program:
    """The statements that are needed so far."""

    def __init__(self, package_folder: Path) -> None:
        self.package_folder = package_folder
        self.modules: dict[str, Module] = {}
        self.kept: set[ast.stmt] = set()
        self.library_imports: list[ast.stmt] = []
        self.owners = {"MODEL_SOURCE": "the script's last lines"}  # where each global name comes from

    def load(self, name: str) -> Module:
        if name not in self.modules:
            module = self.modules[name] = _read_module(self.package_folder, name)
            for bound in module.statements if module.goes_in_whole else []:
                self.keep_name(module, bound)
        return self.modules[name]

    def keep_name(self, module: Module, name: str) -> None:
        """Keep the statements that give `name` its meaning in `module`, and all that they use."""
        if name not in module.statements and name in vars(builtins):
            self._claim(name, "Python's builtins")
        for statement in module.statements.get(name, []):
            if not isinstance(statement, Import):
                self._claim(name, module.path)
            elif not _is_own_import(statement):
                self._claim(name, _imported_object(statement))
            if statement not in self.kept:
                self._keep(module, statement)

    def follow_import(self, statement: Import, place: str) -> Module:
        """Keep what a `from bese.x import y` names, and return that module."""
        if not isinstance(statement, ast.ImportFrom) or statement.level:
            raise _import_error(place, statement, "Write it as `from bese.x import y`")
        if not _module_path(self.package_folder, statement.module or "").is_file():
            raise _import_error(place, statement, f"There is no module {statement.module}; correct the name")
        module = self.load(statement.module or "")
        for alias in statement.names:
            if alias.name not in module.statements:
                raise _import_error(place, statement, f"Name what it defines: it has no `{alias.name}`")
            self.keep_name(module, alias.name)
        return module

    def modules_in_order(self) -> list[Module]:
        """Return the modules in ORDER, each after those that it needs."""
        seen: set[str] = set()
        ordered: list[Module] = []

        def add(name: str) -> None:
            if name in self.modules and name not in seen:
                seen.add(name)
                for needed in sorted(self.modules[name].needs):
                    add(needed)
                ordered.append(self.modules[name])

        for name in *(f"bese.gpt.{stem}" for stem in ORDER), *sorted(self.modules):
            add(name)
        return ordered

    def _keep(self, module: Module, statement: ast.stmt) -> None:
        self.kept.add(statement)
        if not isinstance(statement, Import):
            self.keep_name(module, "")
        elif not _is_own_import(statement):
            if getattr(statement, "module", "") == "__future__":
                raise _import_error(module.path, statement, "It would act on every file; remove it")
            self.library_imports.append(statement)
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                self.keep_name(module, node.id)
            elif isinstance(node, Import) and _is_own_import(node):
                if any(alias.asname for alias in node.names):
                    raise _import_error(module.path, node, "Write it as `from bese.x import y`")
                needed = self.follow_import(node, module.path)
                if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
                    module.needs.add(needed.name)
            elif imported_libraries(node):
                find_requirements(ast.unparse(statement), module.path)  # This refuses uncounted code.

    def _claim(self, name: str, owner: str) -> None:
        if self.owners.setdefault(name, owner) != owner and name not in ("", "_", "*", "__all__"):
            raise InputError(
                f"`{name}` means one thing in {owner} and another in {self.owners[name]}, and a record's "
                "script joins them into one file. Rename one of the two."
            )


def _import_error(place: str, statement: Import, remedy: str) -> InputError:
    cause = f"a record's script cannot hold `{ast.unparse(statement)}`"
    return InputError(f"{place}, line {statement.lineno}: {cause}. {remedy}.")


def _is_own_import(node: ast.AST) -> bool:
    return "bese" in imported_libraries(node) or (isinstance(node, ast.ImportFrom) and node.level > 0)


def _imported_object(statement: Import) -> str:
    (alias,) = statement.names
    if isinstance(statement, ast.ImportFrom):
        return f"{statement.module}.{alias.name}"
    return alias.name if alias.asname else alias.name.partition(".")[0]


def _module_path(package_folder: Path, name: str) -> Path:
    stem = package_folder.joinpath(*name.split(".")[1:])
    return stem.with_suffix(".py") if stem.with_suffix(".py").is_file() else stem / "__init__.py"


def _read_module(package_folder: Path, name: str) -> Module:
    path = _module_path(package_folder, name)
    text = path.read_text(encoding="utf-8-sig")
    module = Module(name, path.relative_to(package_folder.parent).as_posix(), text, ast.parse(text, path))
    has_docstring = ast.get_docstring(module.tree) is not None
    for statement in module.tree.body[1:] if has_docstring else module.tree.body:
        if isinstance(statement, Import):
            for alias in statement.names:  # Each name is filed alone, so that an unused one brings nothing.
                single = copy.copy(statement)
                single.names = [alias]
                module.statements.setdefault(_bound_names(alias)[0], []).append(single)
        elif not (isinstance(statement, ast.If) and NEVER_ON_IMPORT.fullmatch(ast.unparse(statement.test))):
            for bound in _bound_names(statement) or [""]:
                module.statements.setdefault(bound, []).append(statement)
    return module


def _bound_names(node: ast.AST) -> list[str]:
    """Return the global names that a top-level statement binds, also inside its `if` or `try`."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        declared = [name for part in ast.walk(node) if isinstance(part, ast.Global) for name in part.names]
        return [node.name, *declared]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    if isinstance(node, ast.comprehension | ast.Lambda):
        return []
    return [name for child in ast.iter_child_nodes(node) for name in _bound_names(child)]


# ---- The program's text ----


def _add_model(program: Program, model_source: str) -> str:
    """Keep what the user's model imports from bese, and return the section that holds the model."""
    try:
        imports = [node for node in ast.walk(ast.parse(model_source)) if isinstance(node, Import)]
    except (SyntaxError, ValueError) as error:
        raise InputError(f"MODEL_FILE: it is not valid Python: {error}. Correct it.") from None
    modules = {program.follow_import(node, "MODEL_FILE").name for node in imports if _is_own_import(node)}
    find_requirements(model_source, "MODEL_FILE")
    lines = [
        _heading("The model of MODEL_FILE, if there is one"),
        "",
        f"MODEL_SOURCE = {_quote(model_source)}",
    ]
    if modules:
        lines.append("# What the model imports from bese is in this file.")
        lines.append(f"sys.modules.update(dict.fromkeys({sorted(modules)}, sys.modules[__name__]))")
    return "\n".join(lines)


def _quote(text: str) -> str:
    """Return a string literal that shows `text` line by line."""
    if not text:
        return '""'
    lines = (re.sub(r"[^ -~]|\\", lambda found: ascii(found[0])[1:-1], line) for line in text.split("\n"))
    body = re.sub(r"'(?='|\Z)", r"\\'", "\n".join(lines))
    return f"'''\\\n{body}'''"


def _write_imports(statements: list[ast.stmt]) -> str:
    plain: set[str] = set()
    names_from: dict[str, set[str]] = {}
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and statement.names[0].name != "*":
            names_from.setdefault(statement.module or "", set()).update(map(ast.unparse, statement.names))
        else:
            plain.add(ast.unparse(statement))
    lines = [f"from {name} import {', '.join(sorted(names))}" for name, names in sorted(names_from.items())]
    return "\n".join(sorted(plain) + lines)


def _write_module(module: Module, kept: set[ast.stmt]) -> str:
    """Return the module's text with its comments, less its imports and the statements that are not needed."""
    if kept.isdisjoint(module.tree.body):
        return ""
    lines: list[str | None] = list(module.text.split("\n"))
    for statement in module.tree.body:
        if statement not in kept:
            _drop_statement(lines, statement)
            continue
        for node in ast.walk(statement):
            if isinstance(node, Import) and _is_own_import(node):
                before = (lines[node.lineno - 1] or "")[: node.col_offset]
                _drop_statement(lines, node)
                lines[node.lineno - 1] = before + "pass  # The module is part of this file."
    docstring = ast.get_docstring(module.tree) or ""
    opening = [_heading(module.path), *(f"# {line}".rstrip() for line in docstring.splitlines())]
    return "\n".join(opening) + "\n\n" + "\n".join(line for line in lines if line is not None).strip()


def _drop_statement(lines: list[str | None], statement: ast.stmt) -> None:
    """Drop a statement with the comment above it and, for a definition, the blank lines above that."""
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])]) - 1
    while first and (lines[first - 1] or "").lstrip().startswith("#"):
        first -= 1
    while first and hasattr(statement, "body") and lines[first - 1] == "":
        first -= 1
    end = statement.end_lineno or statement.lineno
    lines[first:end] = [None] * (end - first)


def _heading(title: str) -> str:
    return f"# ---- {title} ".ljust(100, "-")
