"""This table defines the splits. To add one, add a row; the tests compare its kernel with its pattern.

A new pattern is usually a variant of an old one, and then it needs only other options for the same kernel.
"""

from typing import NamedTuple


class Split(NamedTuple):
    pattern: str  # written so that tiktoken, Hugging Face and the reference all read it alike
    kernel: str | None  # the module whose `marking_calls` do the work, or None to leave each text whole
    options: dict[str, int] = {}  # noqa: RUF012 (their arguments, which nothing changes)
    other_patterns: tuple[str, ...] = ()  # how published files write the same split


CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
PREFIX = r"[^\r\n\p{L}\p{N}]?"
PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
NOT_LOWER, NOT_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LOWER_WORD, UPPER_WORD = f"{PREFIX}{NOT_LOWER}*{NOT_UPPER}+", f"{PREFIX}{NOT_LOWER}+{NOT_UPPER}*"
GPT4_WORD = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+"

SPLITS = {
    "none": Split(r"(?s:.+)", None),
    "gpt2": Split(
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
        "gpt2",
        other_patterns=(
            r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
            r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
        ),
    ),
    # SmolLM and StarCoder cut out each digit, and give the rest to gpt2's pattern.
    "smollm": Split(
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+",
        "gpt2",
        {"single_digits": True},
    ),
    # tiktoken writes `\p{N}{1,3}+` here, which Hugging Face would read as a repeat of a repeat.
    "cl100k": Split(
        rf"{GPT4_WORD}+|\p{{N}}{{1,3}}|{PUNCTUATION}+[\r\n]*+|\s++\z|\s*[\r\n]|\s+(?!\S)|\s",
        "cl100k",
        {"digits": 3, "keeps_final_white": True},
        (rf"{GPT4_WORD}+|\p{{N}}{{1,3}}|{PUNCTUATION}+[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s",),
    ),
    "llama3": Split(
        rf"{CONTRACTION}|{PREFIX}\p{{L}}+|\p{{N}}{{1,3}}|{PUNCTUATION}[\r\n]*|{WHITE_SPACE}",
        "cl100k",
        {"digits": 3},
        (
            rf"{CONTRACTION}|{PREFIX}\p{{L}}+|\p{{N}}{{1,3}}|{PUNCTUATION}[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
            rf"{GPT4_WORD}|\p{{N}}{{1,3}}|{PUNCTUATION}+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
        ),
    ),
    "nanochat": Split(
        rf"{GPT4_WORD}|\p{{N}}{{1,2}}|{PUNCTUATION}+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+", "cl100k", {"digits": 2}
    ),
    "qwen2": Split(
        rf"{CONTRACTION}|{PREFIX}\p{{L}}+|\p{{N}}|{PUNCTUATION}[\r\n]*|{WHITE_SPACE}", "cl100k", {"digits": 1}
    ),
    "qwen35": Split(
        rf"{CONTRACTION}|{PREFIX}[\p{{L}}\p{{M}}]+|\p{{N}}"
        rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{WHITE_SPACE}",
        "cl100k",
        {"digits": 1, "marks_are_letters": True},
    ),
    "o200k": Split(
        rf"{LOWER_WORD}{CONTRACTION}?|{UPPER_WORD}{CONTRACTION}?|\p{{N}}{{1,3}}"
        rf"|{PUNCTUATION}[\r\n/]*|{WHITE_SPACE}",
        "o200k",
        {"digits": 3, "contractions": True},
    ),
    "tekken": Split(
        rf"{LOWER_WORD}|{UPPER_WORD}|\p{{N}}|{PUNCTUATION}[\r\n/]*|{WHITE_SPACE}",
        "o200k",
        {"digits": 1, "contractions": False},
    ),
}


def split_with_pattern(pattern: str) -> str | None:
    """Return the name of the split that a published file's pattern describes, if there is one."""
    for name, row in SPLITS.items():
        if pattern == row.pattern or pattern in row.other_patterns:
            return name
    return None
