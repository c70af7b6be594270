"""Tell a binary file by its first bytes, so that no error blames such a file on its encoding."""

import codecs
import re

from bese.corpus.suffixes import COMPRESSED_SUFFIXES, suffix_of
from bese.errors import InputError
from bese.formats.shard import SHARD_MAGIC

TABLE_FORMATS = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"FEA1\0\0\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
}
UNPACK, CONVERT = "Unpack it, and give the folder", "Save it as text, JSONL, CSV or Parquet"
DECOMPRESS = "Decompress it, or use gzip, zstd, xz, bzip2 or lz4"
UNREAD_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"7z\xbc\xaf\x27\x1c": f"a 7z archive. {UNPACK}",
    b"Rar!\x1a\x07": f"a RAR archive. {UNPACK}",
    b"\xff\x06\0\0sNaPpY": f"compressed with Snappy. {DECOMPRESS}",
    b"\x5d\0\0": f"compressed with the old lzma format. {DECOMPRESS}",
    b"\x02\x21\x4c\x18": f"compressed with the old lz4 format. {DECOMPRESS}",
    b"LZIP\x01": f"compressed with lzip. {DECOMPRESS}",
    b"\x1f\x9d": f"compressed with Unix compress. {DECOMPRESS}",
    b"\xd0\xcf\x11\xe0": f"an Office document. {CONVERT}",
    b"%PDF-": f"a PDF. {CONVERT}",
    b"{\\rtf": f"rich text. {CONVERT}",
    b"SQLite format 3\0": f"an SQLite database. {CONVERT}",
    b"Obj\x01": f"an Avro file. {CONVERT}",
    b"\x89HDF\r\n": f"an HDF5 file. {CONVERT}",
    b"\x93NUMPY": f"a NumPy array. {CONVERT}",
    b"\x80\x04\x95": f"a Python pickle. {CONVERT}",
    b"\x80\x05\x95": f"a Python pickle. {CONVERT}",
    b"\x89PNG\r\n": "a picture. Give a file of text",
    b"\xff\xd8\xff": "a picture. Give a file of text",
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    SHARD_MAGIC.to_bytes(4, "little"): "a shard. Give its folder, on a local disk",
}
CONTROL_BYTE = rb"[\x00-\x08\x0e-\x19\x1c-\x1f]"
JSON_RECORD = rb'(?m)^[\[ \t]*\{\s*"[^"\n]*" ?:'


def find_table_format(start: bytes) -> str | None:
    return _look_up(start, TABLE_FORMATS)


def refuse_unread_format(name: str, start: bytes) -> None:
    if start[257:262] == b"ustar" and b"\0" in start[:100]:
        raise InputError(f"{name}: it is a tar archive. {UNPACK}.")
    if description := _look_up(start, UNREAD_FORMATS):
        raise InputError(f"{name}: it is {description}.")


def refuse_binary(name: str, start: bytes, was_compressed: bool) -> None:
    """Refuse what is not UTF-8 and is no text in another encoding either."""
    if _is_utf8(start) or re.search(JSON_RECORD, start):  # JSONL reports each bad line by itself.
        return
    suffix = suffix_of(name)
    if suffix in (*COMPRESSED_SUFFIXES, ".parquet", ".arrow", ".feather") and not was_compressed:
        raise InputError(f"{name}: it does not begin as a {suffix} file does. Copy it again.")
    if re.search(CONTROL_BYTE, start):
        raise InputError(
            f"{name}: it is a binary file, in no format that bese reads. {CONVERT}. --encoding binary takes "
            "any bytes, and --encoding utf-16-le takes text that Windows saved without a BOM."
        )


def _look_up(start: bytes, table: dict[bytes, str]) -> str | None:
    if not start.startswith(tuple(table)):  # This one call is quicker, which counts for many small files.
        return None
    return next(value for signature, value in table.items() if start.startswith(signature))


def _is_utf8(start: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)  # The last character may be cut off.
    except UnicodeError:
        return False
    return True
