"""The table of splits. Each split is one row, and no other file names it."""

from typing import NamedTuple


class Split(NamedTuple):
    pattern: str  # tiktoken, Hugging Face and the reference all read it alike
    kernel: str | None  # None leaves each text whole


SPLITS = {
    "none": Split(r"(?s:.+)", None),
    "gpt2": Split(
        r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++\z|\s+(?!\S)|\s", "gpt2"
    ),
    "cl100k": Split(
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*+"
        r"|\s++\z|\s*[\r\n]|\s+(?!\S)|\s",
        "cl100k",
    ),
}
