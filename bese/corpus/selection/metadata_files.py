"""Recognise files that lie beside a corpus but are not part of it: READMEs, caches and our own output."""

import re
from collections.abc import Callable

from bese.corpus.shards.folder import export_folder_of
from bese.corpus.storage.stored_file import StoredFile
from bese.corpus.suffixes import format_by_suffix, uncompressed_path
from bese.errors import InputError
from bese.formats.files import parse_json_object, typed_field
from bese.formats.shard import UNFINISHED_SUFFIX

METADATA_NAMES = r"""(?x)
    (.*[^a-z])?read[-_]?me([^a-z].*)?\.(txt|text|md|rst|html)
    | [\d_]*(read[-_ ]?me|licen[cs]e|copying|copyright|notice|changelog|citation|authors|contributing|credits
        | terms[-_ ]of[-_ ]use|data(set)?[-_ ]?card|datasheet)
        ([-_.][a-z]{2,3}([-_][a-z]{2})?|-apache)?(\.txt|\.text|\.md|\.rst|\.cff|\.html)?
    | ((md5|sha\d+)(sums?)?|checksums?|manifest|requirements|robots)(\.txt)?
    | .*\.(md5|sha\d+|crc)
    | (dataset_infos?|dataset_dict|dataset-metadata|croissant|datapackage)\.json
    | (_?metadata|(.*_)?manifest)\.json
    | (config|stats|schema|tokenizer|tokenizer_config|special_tokens_map|vocab)\.json
    | merges\.txt | _success | _metadata | _common_metadata
"""
BESIDE_SHARDS = re.compile(r"manifest\.json|tokenizer\..*|byte_table\.npz|.*\.bin")
OUR_JSON = b'{\n  "format": "bese-'
DATASET_CACHE = re.compile(r"cache-[0-9a-f]+.*\.arrow")
LARGEST_STATE = 1 << 26


def describes_corpus(file: StoredFile) -> bool:
    return bool(re.fullmatch(METADATA_NAMES, uncompressed_path(file.name).rpartition("/")[2]))


def is_dataset_cache(file: StoredFile) -> bool:
    """Return whether Hugging Face's `map` or `filter` gives this name to its results."""
    return bool(DATASET_CACHE.fullmatch(_folder_and_name(file)[1]))


def own_output_test(files: list[StoredFile]) -> Callable[[StoredFile], bool]:
    """Return a test for exports and tokenizers, which may well have been saved into the corpus's folder."""
    others = (file.address for file in files if not format_by_suffix(file.name))
    exports = {address: folder for address in others if (folder := export_folder_of(address)) is not None}
    shard_folders = set(exports.values())

    def test(file: StoredFile) -> bool:
        folder, name = _folder_and_name(file)
        if file.address in exports or (folder in shard_folders and BESIDE_SHARDS.fullmatch(name)):
            return True
        if file.remote or file.one_shot or not name.endswith(".json"):
            return False
        with file.open() as stream:
            return stream.read(len(OUR_JSON)) == OUR_JSON

    return test


def unused_dataset_files(files: list[StoredFile]) -> set[str]:
    """Name the files of Hugging Face dataset folders that hold none of the dataset's rows.

    `map` and `filter` leave their results in the folder, and a second save may leave the first one's files.
    """
    folders: dict[str, dict[str, StoredFile]] = {}
    for file in files:
        folder, name = _folder_and_name(file)
        folders.setdefault(folder, {})[name] = file
    unused: set[str] = set()
    for by_name in folders.values():
        tables = {name for name in by_name if name.endswith(".arrow")}
        if tables and {"state.json", "dataset_info.json"} <= by_name.keys():
            extras = {"state.json", *tables} - _saved_tables(by_name["state.json"], tables)
        else:
            caches = {name for name in tables if is_dataset_cache(by_name[name])}
            extras = caches if caches != tables else set()
        unused.update(by_name[name].name for name in extras)
    return unused


def _saved_tables(state: StoredFile, present: set[str]) -> set[str]:
    with state.open() as stream:
        content = stream.read(min(state.size or 0, LARGEST_STATE))
        entries = typed_field(parse_json_object(content), "_data_files", list)
        names = {typed_field(entry, "filename", str) for entry in entries}
    if missing := names - present:
        raise InputError(
            f"{state.name}: it lists {min(missing)}, which is not there. Copy the dataset again."
        )
    return names


def _folder_and_name(file: StoredFile) -> tuple[str, str]:
    folder, _, name = file.address.removesuffix(UNFINISHED_SUFFIX).rpartition("/")
    return folder, name
