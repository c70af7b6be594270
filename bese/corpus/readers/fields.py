"""Find the text in a record, which is a parsed JSON object or a caller's dict, or in a table's columns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bese.corpus.chunks import Chunk, LoadedChunk, Notes, group_documents
from bese.corpus.options import ReadOptions
from bese.errors import InputError

JSON_TYPES = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
JSON_TYPES |= {int: "a number", float: "a number"}
KEYS_SHOWN = 12


def text_of(record: Any, field: str) -> bytes:
    """Return the record's text, or raise ValueError with the cause and the remedy."""
    if not isinstance(record, dict):
        remedy = " If the whole file is one array, pass --format json." if isinstance(record, list) else ""
        raise ValueError(f"the record is {_kind(record)}, not an object.{remedy}")
    if not isinstance(record.get(field), str):
        found = f"is {_kind(record[field])}, not a string" if field in record else "is missing"
        raise ValueError(
            f'"{field}" {found}; the keys are {list_names(list(record))}. --text-field picks another.'
        )
    try:
        return record[field].encode()
    except UnicodeEncodeError:
        raise ValueError("the text has a lone surrogate, which is not valid Unicode.") from None


def record_chunks(records: Iterable[Any], options: ReadOptions, chunk_bytes: int) -> Iterator[Chunk]:
    notes = Notes()

    def documents() -> Iterator[bytes]:
        for number, record in enumerate(records, 1):
            try:
                yield text_of(record, options.text_field)
            except ValueError as error:
                notes.report_bad_record(f"record {number}: {error}", options)

    for batch in group_documents(documents(), chunk_bytes):
        yield LoadedChunk(batch, batch.size, notes.take())


def looks_like_records(start: bytes, field: str) -> bool:
    """Return whether text begins as JSONL or a JSON array does, with the text field in its first record."""
    return bool(
        re.match(rb'(\[\s*)?\{\s*("[^\n]*)?"%s": ?"' % re.escape(field.encode()), start[:4096].lstrip())
    )


def list_names(names: Sequence[object]) -> str:
    shown = ", ".join(f"{str(name)[:40]!r}" for name in names[:KEYS_SHOWN]) or "none"
    return shown + (", ..." if len(names) > KEYS_SHOWN else "")


def _kind(value: Any) -> str:
    return JSON_TYPES.get(type(value), f"of type {type(value).__name__}")


class MissingColumn(InputError):
    """The table has no column of text under the name that was asked for."""


def matching_columns(names: Sequence[object], field: str) -> list[int]:
    """Return the columns named `field`, or else those that differ from it only in case and outer spaces."""
    exact = [index for index, name in enumerate(names) if str(name) == field]
    wanted = field.strip().casefold()
    return exact or [index for index, name in enumerate(names) if str(name).strip().casefold() == wanted]


def find_column(place: str, names: Sequence[object], field: str) -> int:
    matches = matching_columns(names, field)
    if len(matches) > 1:
        raise InputError(
            f'{place}: {len(matches)} columns are named "{field}"; the columns are {list_names(names)}. '
            "Rename all but one."
        )
    if not matches:
        raise column_error(place, names, field, "is missing")
    return matches[0]


def column_error(place: str, names: Sequence[object], field: str, cause: str) -> MissingColumn:
    return MissingColumn(
        f'{place}: the column "{field}" {cause}; the columns are {list_names(names)}. --text-field (in '
        "Python, read=bese.ReadOptions(text_field=...)) picks another."
    )
