"""Collect the code that a record ships: the script that ran, its readable source, and its requirements."""

import re
from contextlib import suppress
from pathlib import Path

from bese.bundler.packed import (
    SOURCE_NAME,
    is_packed,
    is_source_of,
    pack_script,
    packed_version,
    unpack_script,
)
from bese.bundler.requirements import find_requirements
from bese.bundler.source import build_source, find_model_source
from bese.errors import InputError
from bese.formats.files import read_file, write_atomically
from bese.formats.run import RUN_NAME, SCRIPT_NAME, RunSummary

PIN = re.compile(r"\w[\w.-]*==\w[\w.!+-]*", re.ASCII)
OLDEST_TORCH = "2.9"


def collect_code(folder: Path, run: RunSummary) -> dict[str, bytes]:
    """Return the files by their names in the record. A script that is not packed is its own source."""
    path = folder / SCRIPT_NAME
    script = read_file(path, "script")
    files = {SCRIPT_NAME: script}
    try:
        program = unpack_script(script) if is_packed(script) else script.decode("utf-8-sig")
        model_source = find_model_source(program)
    except (ValueError, SyntaxError) as error:
        raise InputError(f"{path}: it was changed after the run: {error}") from None
    if is_packed(script):
        files[SOURCE_NAME] = _find_source(folder, script, model_source)
    versions = (
        find_requirements(program, str(path)) | find_requirements(model_source, str(path)) | run.versions
    )
    if not all(PIN.fullmatch(f"{library}=={version}") for library, version in versions.items()):
        raise InputError(f"{folder / RUN_NAME}: its library versions are damaged. Copy the run again.")
    return files | {"requirements.txt": _write_requirements(versions)}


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
    """Return the script's source: the run's copy, else today's trainer, else the text without comments."""
    path = folder / SOURCE_NAME
    if path.exists():
        source = read_file(path, "source")
        if packed_version(script) == 1:  # Its names were shortened, so the two cannot be compared.
            return source
        with suppress(InputError):
            if is_source_of(source, script):
                return source
        raise InputError(f"{path}: it is not the source of the {SCRIPT_NAME} that ran. Restore or delete it.")
    with suppress(InputError):
        if is_source_of(source := build_source(model_source), script):
            return source
    return unpack_script(script).encode()


def _write_requirements(versions: dict[str, str]) -> bytes:
    """Pin each library but torch, whose build must suit the machine's driver, and Triton, which it brings."""
    lines = []
    for library, version in versions.items():
        if library == "torch":
            lines.append(f"torch>={OLDEST_TORCH}  # An installed torch is kept. The runs used {version}.")
        elif library == "triton":
            lines.append(f"# Triton comes with torch. The runs used {version}.")
        else:  # A local version such as "+cu128" names a build that not every index has.
            lines.append(f"{library}=={str(version).partition('+')[0]}")
    return "".join(f"{line}\n" for line in lines).encode()
