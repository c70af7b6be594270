"""Find the libraries that a record's script needs, and refuse code that would go uncounted."""

import ast
import importlib.metadata
import importlib.util
import sys

from bese.errors import InputError

# The trainer itself imports these, and a run records the versions of those that it used.
TRAINER_LIBRARIES = {"torch", "triton", "numpy", "sentencepiece", "constriction", "safetensors"}


def find_requirements(program: str, name: str) -> dict[str, str]:
    """Return the installed version of each further library that `program` imports. `name` is for errors.

    A library that is not installed is left out if its import may never run, as under `try`.
    """
    tree = ast.parse(program)
    libraries = sorted(imported_libraries(*ast.walk(tree)) - TRAINER_LIBRARIES - {"bese"})
    providers = importlib.metadata.packages_distributions() if libraries else {}
    versions: dict[str, str] = {}
    for library in libraries:
        distributions = [provider for provider in providers.get(library, []) if provider != "bese"]
        may_load = library in imported_libraries(*tree.body) or "sys.path" in program
        if not distributions and (may_load or library in sys.modules or importlib.util.find_spec(library)):
            raise InputError(
                f"{name}: it imports {library}, which is not an installed library, so a record could neither "
                "count that code nor require it. Install it with pip, or move its code into this file."
            )
        versions |= {provider: importlib.metadata.version(provider) for provider in distributions}
    return versions


def imported_libraries(*nodes: ast.AST) -> set[str]:
    """Return the libraries that the import statements among `nodes` name, apart from Python's own."""
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"__main__"}
