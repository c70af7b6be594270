"""Tell a file's format by its suffix. A folder may hold millions of names, so we use strings and not Path."""

import re

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2", ".bzip2", ".lz4")
SUFFIX_FORMATS = {
    ".txt": "txt",
    ".text": "txt",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
}


def suffix_of(name: str) -> str:
    """Return the last suffix, in lower case."""
    return _split_suffix(_plain_path(name))[1]


def uncompressed_path(name: str) -> str:
    """Return the path in lower case, without the suffix of any compression."""
    stem, suffix = _split_suffix(_plain_path(name))
    return stem if suffix in COMPRESSED_SUFFIXES else stem + suffix


def format_by_suffix(name: str) -> str | None:
    return SUFFIX_FORMATS.get(_split_suffix(uncompressed_path(name))[1])


def path_without_format(name: str) -> str:
    """Return what `a.jsonl`, `a.jsonl.gz` and `a.parquet` have in common."""
    stem, suffix = _split_suffix(uncompressed_path(name))
    return stem if suffix in SUFFIX_FORMATS else stem + suffix


def _plain_path(name: str) -> str:
    """Drop a URL's query. Of a chain of URLs, keep the first that names a file."""
    found = "://" in name and re.search(r"(?i)https?://[^?#]*|\w+://.*?(?=::|\?|$)", name)
    return (found[0] if found else name).lower()


def _split_suffix(path: str) -> tuple[str, str]:
    dot = path.rfind(".")
    return (path[:dot], path[dot:]) if dot > path.rfind("/") + 1 else (path, "")
