"""These classes hold what the user may say about a corpus: where it is, and how to read it."""

import codecs
import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from bese.errors import InputError, check_choice, without_secrets

FORMATS = ("auto", "txt", "jsonl", "json", "csv", "tsv", "tsv-quoted", "tsv-unquoted", "parquet", "arrow")
TXT_DOCUMENTS = ("file", "section", "paragraph", "line", "separator")
NEWLINES = ("keep", "lf")
ON_ERROR = ("stop", "skip")
# The formats that each option applies to. The others apply to all.
OPTION_FORMATS = {
    "text_field": ("json", "csv", "tsv", "parquet", "arrow"),
    "newlines": ("txt", "csv", "tsv"),
    "separator": ("txt",),
    "txt_documents": ("txt",),
    "source_tokenizer": (),
}
BINARY = "binary"


@dataclass(frozen=True)
class Location:
    """A Location names a corpus as a command does: by a path, a glob, a URL, or "-" for stdin."""

    name: str

    def __repr__(self) -> str:
        return f"Location(name={without_secrets(self.name)!r})"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | os.PathLike):
            raise InputError(f"a Location's name is {self.name!r}. Give a URL, a path or '-' as a str.")
        object.__setattr__(self, "name", os.fsdecode(self.name))


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """These options say how files become documents. Each field is also a flag, such as `--text-field`."""

    format: str = "auto"
    text_field: str = "text"
    on_error: str = "stop"
    encoding: str = "utf-8"  # or "binary", to take any bytes
    newlines: str = "keep"
    txt_documents: str = "file"
    separator: str = ""  # implies txt_documents="separator"
    source_tokenizer: str = ""  # for a corpus of shards that have no manifest
    legacy: bool = False  # Read as releases 0.1 and 0.2 did, for their exports. It has no flag.

    def __post_init__(self) -> None:
        for name in ("text_field", "encoding", "separator", "source_tokenizer"):
            value = getattr(self, name)
            if not isinstance(value, str) or value.encode(errors="ignore").decode() != value:
                raise InputError(f"{name} is {value!r}. Give a string of Unicode text.")
        check_choice("format", self.format, FORMATS)
        check_choice("on_error policy", self.on_error, ON_ERROR)
        check_choice("newlines policy", self.newlines, NEWLINES)
        check_choice("kind of .txt document", self.txt_documents, TXT_DOCUMENTS)
        if self.separator and self.txt_documents == "file":
            object.__setattr__(self, "txt_documents", "separator")
        if bool(self.separator) != (self.txt_documents == "separator"):
            raise InputError(
                "--separator TEXT and --txt-documents separator go together. Give --separator alone."
            )
        if self.encoding != BINARY:
            try:
                "".encode(self.encoding)  # This rejects codecs that are not for text, such as base64.
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name.removesuffix("-sig"))
            except (LookupError, ValueError):
                raise InputError(
                    f"there is no encoding {self.encoding!r}. Give one such as cp1252, utf-16-le or binary."
                ) from None

    def to_record(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, without this machine's paths."""
        defaults = dataclasses.asdict(ReadOptions(source_tokenizer=self.source_tokenizer))
        return {name: value for name, value in dataclasses.asdict(self).items() if value != defaults[name]}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "ReadOptions":
        if unknown := record.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise InputError(f"the manifest has the unknown reader option {min(unknown)!r}. Upgrade bese.")
        return cls(**record)
