"""Collect the code that a record ships: the script that ran, its readable source, and its requirements."""

import importlib.metadata
import re
from pathlib import Path

from bese.bundler.packed import SOURCE_NAME, is_packed, is_source_of, pack_script, unpack_script
from bese.bundler.source import LIBRARIES, build_source, find_libraries, find_model_source
from bese.errors import InputError, warn
from bese.formats.files import read_file, write_atomically
from bese.formats.run import RUN_NAME, SCRIPT_NAME, RunSummary

PIN = re.compile(r"\w[\w.-]*==\w[\w.!-]*", re.ASCII)


def collect_code(folder: Path, run: RunSummary) -> dict[str, bytes]:
    """Return the files by their names in the record. A script that is not packed is its own source."""
    script = read_file(folder / SCRIPT_NAME, "script")
    files, versions = {SCRIPT_NAME: script}, dict(run.versions)
    if is_packed(script):
        try:
            model_source = find_model_source(unpack_script(script))
        except (ValueError, SyntaxError) as error:
            raise InputError(f"{folder / SCRIPT_NAME}: it was changed after the run: {error}") from None
        files[SOURCE_NAME] = _find_source(folder, script, model_source)
        versions = _installed_versions(find_libraries(model_source)) | versions
    # A local version such as "+cpu" names a build that not every index has.
    pins = [f"{library}=={str(version).partition('+')[0]}" for library, version in versions.items()]
    if not all(PIN.fullmatch(pin) for pin in pins):
        raise InputError(f"{folder / RUN_NAME}: its library versions are damaged. Copy the run again.")
    return files | {"requirements.txt": "".join(f"{pin}\n" for pin in pins).encode()}


def repack_script(folder: Path) -> Path:
    """Pack the folder's edited readable source into its train_gpt.py, and return that file's path."""
    if not (folder / SOURCE_NAME).is_file():
        raise InputError(
            f"{folder}: it is not a folder with a {SOURCE_NAME}. Give a record that bese packed."
        )
    source, script = read_file(folder / SOURCE_NAME, "source"), folder / SCRIPT_NAME
    if (folder / RUN_NAME).exists():
        raise InputError(
            f"{folder}: a run must keep the script that ran. Copy {SOURCE_NAME} elsewhere first."
        )
    if script.exists() and not is_packed(read_file(script, "script")):
        raise InputError(f"{script}: bese did not pack this file, so it is not replaced. Move it away first.")
    try:
        packed = pack_script(source)
    except InputError as error:
        raise InputError(f"{folder / SOURCE_NAME}: {error}") from None
    write_atomically(script, packed)
    return script


def _find_source(folder: Path, script: bytes, model_source: str) -> bytes:
    """Return the run's readable source. A run started from the packed file alone has none, so build it."""
    path = folder / SOURCE_NAME
    if path.exists():
        source = read_file(path, "source")
        try:
            if is_source_of(source, script):
                return source
        except InputError:
            pass
        warn(f"{path}: it is not the source of the {SCRIPT_NAME} that ran, so it is not shipped.")
    source = build_source(model_source)
    if is_source_of(source, script):
        return source
    warn(
        f"{folder / SCRIPT_NAME}: another version of bese packed it, so the record's {SOURCE_NAME} is its "
        f"minified text. To ship the commented source, put that in {folder} and pack again."
    )
    return unpack_script(script).encode()


def _installed_versions(libraries: set[str]) -> dict[str, str]:
    """Return the versions of what a user's model imports, beyond the libraries that a run records."""
    others = sorted(libraries - LIBRARIES)
    providers = importlib.metadata.packages_distributions() if others else {}
    if missing := [library for library in others if library not in providers]:
        raise InputError(
            f"the runs' model imports {missing[0]}, which is not installed. Install it to pack them."
        )
    return {name: importlib.metadata.version(name) for library in others for name in providers[library]}
