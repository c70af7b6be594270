"""Check what a Python caller passes as a corpus, and catch mistakes such as a file name given as text.

Tables are recognised by the library that their class comes from, so that none of those is imported here.
"""

import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import Any

from bese.corpus.chunks import Chunk
from bese.corpus.options import BINARY, Location, ReadOptions
from bese.corpus.readers.csv_file import looks_like_table
from bese.corpus.readers.decoding import find_codec, find_table_format
from bese.corpus.readers.fields import find_column, list_names, looks_like_records
from bese.corpus.suffixes import format_by_suffix
from bese.errors import InputError

SINGLE_ITEMS = (str, bytes, bytearray, memoryview, os.PathLike, Location)
ITEMS_CHECKED = 64  # of a long list of texts; looking each one up on disk would be slow
LONGEST_PATH = 1024
ROWS_AT_ONCE = 1024
# This matches a URL, a path, a glob or a file name, if it has no spaces.
NAME = r"-|\S*[\w*~.]/\S*|/\w\S*|\w+://\S+|\S*[\w*?\]]\.[A-Za-z*]\w{0,7}|[\w.-]+\*"


def items_of(corpus: Any, options: ReadOptions) -> Iterable[Any]:
    """Return the corpus as an iterable of texts, records, tables, paths and locations."""
    if isinstance(corpus, SINGLE_ITEMS) or is_table(corpus):
        return [corpus]
    kind = type(corpus).__name__
    if isinstance(corpus, Mapping) or _holds_names(corpus):
        raise InputError(
            f"the corpus ({kind}) gives the names {list_names(list(corpus))}, not texts. Pass one of its "
            "entries, as in data['train'] or data['text'], or pass data.values()."
        )
    if kind in ("DataFrame", "LazyFrame"):
        raise InputError(
            f"this kind of {kind} is not read. Pass its text column, or a pandas or Arrow table."
        )
    if not isinstance(corpus, Iterable):
        raise InputError(f"a corpus is text, a Path, a table, or an iterable of those, not {kind}.")
    if hasattr(corpus, "readline"):
        return _lines_of(corpus, options)
    return corpus


def _holds_names(corpus: Any) -> bool:
    if isinstance(corpus, KeysView):  # The keys of `dict.fromkeys(texts)` or of a Counter are texts.
        mapping = getattr(corpus, "mapping", None) or getattr(corpus, "_mapping", {})
        return not all(value is None or type(value) is int for value in mapping.values())
    is_index = type(corpus).__name__ == "Index" and _comes_from(corpus, "pandas")
    return is_index and len(corpus) < ITEMS_CHECKED  # A long index holds texts, not a frame's columns.


def _lines_of(file: Any, options: ReadOptions) -> Iterator[Any]:
    """Yield each line of an open text file as a document. Refuse a file of any other format."""
    name = getattr(file, "name", None)
    name = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""
    try:
        for number, line in enumerate(file):
            if number == 0 and options.format != "txt" and _is_structured(name, _start_of(line), options):
                raise InputError(
                    f"{name or 'the open file'}: an open file gives its raw lines, which are not its "
                    f"documents. Pass pathlib.Path({name or '...'!r}) instead."
                )
            yield line
    except (UnicodeError, io.UnsupportedOperation) as error:
        raise InputError(
            f"{name or 'the open file'}: cannot read its lines: {error}. Pass its pathlib.Path instead."
        ) from None


def _is_structured(name: str, start: bytes, options: ReadOptions) -> bool:
    if options.format != "auto" or format_by_suffix(name) not in (None, "txt"):
        return True
    is_binary = bool(find_codec(start) or find_table_format(start))
    is_table = not format_by_suffix(name) and looks_like_table(start, options.text_field)
    return (
        (is_binary and options.encoding != BINARY)
        or is_table
        or looks_like_records(start, options.text_field)
    )


def _start_of(text: Any) -> bytes:
    start = text[:4096].encode(errors="replace") if isinstance(text, str) else bytes(text[:4096])
    return start.decode("utf-8-sig", "surrogateescape").encode(errors="surrogateescape")


def check_texts(items: Iterable[Any], options: ReadOptions, is_one_string: bool) -> Iterator[Any]:
    """Yield the items. Refuse if the first strings may as well be the names or the raw content of files."""
    is_alone = isinstance(items, list | tuple) and len(items) == 1
    iterator, texts = iter(items), []
    for item in itertools.islice(iterator, ITEMS_CHECKED):
        if isinstance(item, str):
            texts.append(item[:4096].rstrip("\r\n"))  # A list of names may have been read from a file.
            exists = os.path.exists if is_alone else os.path.isfile  # Unlike Path's, these never raise.
            if len(item) <= LONGEST_PATH and exists(item):
                raise _name_error(item, "names a file")
        yield item
    if texts and not options.legacy:
        may_be_name = is_one_string and len(texts[0]) <= LONGEST_PATH and re.fullmatch(NAME, texts[0])
        if may_be_name or all(map(_names_corpus_files, texts)):
            raise _name_error(texts[0], "looks like a name")
        if options.format != "txt":
            _refuse_raw_table(texts, options.text_field)
    yield from iterator


def _names_corpus_files(text: str) -> bool:
    if len(text) > LONGEST_PATH or "\n" in text:
        return False
    has_few_words = len(text.split()) <= 3 or ("/" in text and "://" not in text)
    return bool(has_few_words and format_by_suffix(text)) or bool(re.fullmatch(r"\S*\w/\*+", text))


def _name_error(text: str, cause: str) -> InputError:
    kind = "bese.Location" if "://" in text or text == "-" else "pathlib.Path"
    return InputError(
        f"{text!r} {cause}, but a str is the text itself. Pass {kind}({text!r}), or if it is "
        "text, pass it as bytes."
    )


def _refuse_raw_table(texts: list[str], field: str) -> None:
    start, remedy = (
        _start_of("\n".join(texts[:2])),
        'If it is text, pass read=bese.ReadOptions(format="txt").',
    )
    if looks_like_records(start, field) or (looks_like_table(start, field) and b"\n" in start):
        raise InputError(
            f"the corpus begins with {texts[0][:40]!r}, as a JSONL or CSV file does. Pass that file's "
            f"pathlib.Path. {remedy}"
        )
    if field in texts and 1 < len(texts) < ITEMS_CHECKED and all(map(str.isidentifier, texts)):
        raise InputError(
            f"the corpus is the words {list_names(texts)}. If those name columns, pass the table. {remedy}"
        )


def is_table(item: Any) -> bool:
    if _comes_from(item, "datasets"):  # Any other dataset of theirs is read as an iterable of records.
        return hasattr(item, "num_rows") and not isinstance(item, Mapping) and item.format["type"] != "custom"
    if _comes_from(item, "pyarrow"):
        return hasattr(item, "to_pylist") or hasattr(item, "scanner")
    return hasattr(type(item), "columns") and hasattr(item, "shape") and _comes_from(item, "pandas", "polars")


def _comes_from(item: Any, *libraries: str) -> bool:
    return any(kind.__module__.partition(".")[0] in libraries for kind in type(item).__mro__)


def as_document(item: Any) -> bytes:
    """Return the bytes of a buffer. Any other object is most likely a row of a table."""
    if not isinstance(item, bytearray | memoryview):
        raise InputError(
            f"a text must be str or bytes, not {type(item).__name__}. To read a table, pass the table itself "
            "or its text column."
        )
    return bytes(item)


class TableColumn:
    """This class reads the text column of a pandas, Polars, Arrow or Hugging Face table."""

    size = None

    def __init__(self, table: Any, options: ReadOptions) -> None:
        import pyarrow

        from bese.corpus.readers.arrow import find_text_column

        self.name, self._options, field = f"the {type(table).__name__}", options, options.text_field
        if isinstance(table, pyarrow.Array | pyarrow.ChunkedArray):
            table = pyarrow.table({field: table})
        elif not _comes_from(table, "pyarrow", "datasets"):
            table = pyarrow.table({field: self._copy_column(table)})
        schema = table.features.arrow_schema if _comes_from(table, "datasets") else table.schema
        self._table, self._column = table, schema.names[find_text_column(self.name, schema, field)]

    def chunks(self, chunk_bytes: int) -> Iterator[Chunk]:
        from bese.corpus.readers.arrow import column_chunks

        table = self._table
        if _comes_from(table, "datasets"):  # Its own iterator knows the order after `shuffle` or `select`.
            parts = table.select_columns(self._column).with_format("arrow").iter(ROWS_AT_ONCE)
        elif hasattr(table, "scanner"):
            parts = table.to_batches(columns=[self._column])
        else:
            parts = table.to_batches() if hasattr(table, "to_batches") else [table]
        return column_chunks(
            (part.column(self._column) for part in parts), self.name, self._options, chunk_bytes
        )

    def _copy_column(self, frame: Any) -> Any:
        """Return the text column as an Arrow array, so that every pass sees the frame as it is now."""
        import pyarrow

        names = list(frame.columns)
        column = frame[names[find_column(self.name, names, self._options.text_field)]]
        try:
            return (
                column.to_arrow() if hasattr(column, "to_arrow") else pyarrow.array(column, from_pandas=True)
            )
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(
                f'{self.name}: its column "{column.name}" is not all text: {error}. Mend those rows.'
            ) from None
