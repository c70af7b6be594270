"""Join the trainer's modules into one readable program, which runs where bese is not installed."""

import ast
import functools
import graphlib
import importlib.metadata
import re
import sys
from pathlib import Path

from bese.bundler.modules import (
    PACKAGE_FOLDER,
    Import,
    Module,
    Selection,
    imported_libraries,
    is_own_import,
    optional_methods,
)
from bese.errors import InputError

ENTRY_MODULE = "bese.gpt.command_line"
LIBRARIES = {"torch", "numpy", "sentencepiece", "constriction", "triton", "safetensors"}
OPENING = '''"""Train a GPT and score it in bits per byte. `--help` lists the settings.

bese joined the modules named below into this file, and left out what the trainer does not use.
train_gpt.py is the same program, minified and compressed. `bese record check` confirms that the two agree.
"""

'''
CLOSING = """if __name__ == "__main__":
    _script = Path(__file__)
    _source = _script.with_name("train_gpt_source.py")
    sys.exit(main(_script.read_bytes(), MODEL_SOURCE, _source.read_bytes() if _source.is_file() else b""))
"""


@functools.lru_cache(maxsize=8)
def build_source(model_source: str = "", package_folder: Path = PACKAGE_FOLDER) -> bytes:
    """Return the readable trainer. `model_source` is the text of a user's MODEL_FILE, which it then holds."""
    selection = Selection(package_folder)
    selection.require(ENTRY_MODULE, "main")
    model_section = _add_model(selection, model_source)
    selection.add_methods()
    sections = [_write_module(module, selection) for module in _in_import_order(selection)]
    imports = [*selection.library_imports, *ast.parse("import sys; from pathlib import Path").body]
    _check_libraries(selection)
    parts = [OPENING + _write_imports(imports), *filter(None, sections), model_section, CLOSING]
    return "\n\n\n".join(parts).encode()


def find_model_source(program: str) -> str:
    """Return the user's model that a program holds, or "" if it holds none."""
    for statement in ast.parse(program).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="MODEL_SOURCE")], value=ast.Constant(value=str(text))):
                return text
    return ""


def find_libraries(program: str) -> set[str]:
    """Return the libraries that a program imports anywhere, apart from Python's own and bese."""
    statements = [node for node in ast.walk(ast.parse(program)) if isinstance(node, Import)]
    names = {name for statement in statements for name in imported_libraries(statement)}
    return names - sys.stdlib_module_names - {"bese"}


def _add_model(selection: Selection, model_source: str) -> str:
    """Keep what the user's model imports from bese, and return the section that holds the model."""
    modules = set()
    try:
        for node in ast.walk(ast.parse(model_source)):
            if isinstance(node, ast.ImportFrom) and is_own_import(node) and not node.level:
                modules.add(node.module or "")
                for alias in node.names:
                    selection.require(node.module or "", alias.name)
            elif is_own_import(node):
                raise ImportError(f"write `{ast.unparse(node)}` as `from bese.x import y`")
        selection.attributes.update(re.findall(r"\w+", model_source))
        selection.add_methods()
        _check_libraries(selection)
        for library in sorted(find_libraries(model_source) - LIBRARIES):
            if library not in importlib.metadata.packages_distributions():
                raise ImportError(f"{library} is not an installed library, so its code would not be counted")
    except (ImportError, SyntaxError, ValueError) as error:
        raise InputError(f"MODEL_FILE cannot go into a record's script: {error}. Mend the file.") from None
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


def _check_libraries(selection: Selection) -> None:
    statements = list(selection.library_imports)
    for statement in selection.kept:
        if not isinstance(statement, ast.ClassDef) or not optional_methods(statement):
            statements += [node for node in ast.walk(statement) if isinstance(node, Import)]
    for statement in statements:
        if not set(imported_libraries(statement)) <= sys.stdlib_module_names | LIBRARIES | {"bese"}:
            raise ImportError(f"a record's script cannot hold `{ast.unparse(statement)}`")


def _in_import_order(selection: Selection) -> list[Module]:
    """Return the modules, each after those that it imports at its top."""
    order: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for name, module in sorted(selection.modules.items()):
        imported = {node.module for node in module.tree.body if isinstance(node, ast.ImportFrom)}
        order.add(name, *sorted(selection.modules.keys() & imported))
    return [selection.modules[name] for name in order.static_order()]


def _write_imports(statements: list) -> str:
    plain: set[str] = set()
    names_from: dict[str, set[str]] = {}
    for statement in statements:
        if isinstance(statement, ast.ImportFrom):
            names_from.setdefault(statement.module or "", set()).update(map(ast.unparse, statement.names))
        else:
            plain.add(ast.unparse(statement))
    lines = [f"from {name} import {', '.join(sorted(names))}" for name, names in sorted(names_from.items())]
    return "\n".join(sorted(plain) + lines)


def _write_module(module: Module, selection: Selection) -> str:
    """Return the module's text with its comments, less the statements that are not needed."""
    if selection.kept.isdisjoint(module.tree.body):
        return ""
    lines: list[str | None] = list(module.lines)
    for statement in module.tree.body:
        if statement not in selection.kept:
            _drop_statement(lines, statement)
            continue
        for node in filter(is_own_import, ast.walk(statement)):
            assert isinstance(node, Import)
            _drop_statement(lines, node)
            lines[node.lineno - 1] = " " * node.col_offset + "pass  # The module is part of this file."
        for method in optional_methods(statement):
            if method not in selection.kept:
                _drop_statement(lines, method)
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
