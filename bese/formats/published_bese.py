"""This module reads the tokenizer files of BESE's author (openai/parameter-golf, pull requests 973, 1666)."""

import string
from dataclasses import dataclass
from typing import Any

from bese.formats.byte_table import MAX_TOKEN_BYTES, ByteTable
from bese.formats.files import typed_field

CONTROL_IDS = range(4)  # pad, bos, eos, unk
GROUP_POSITIONS = 4
OTHER_SYMBOLS = 17  # five marks, the quote, the catch-all and ten digits


@dataclass(frozen=True)
class PublishedBese:
    single_letters: str
    groups: tuple[str, ...]
    merges: list[tuple[int, int]]

    def byte_table(self) -> ByteTable:
        """Return the bytes of each id. A group's symbol counts as none, and the position after it as one."""
        lengths = [0] * len(CONTROL_IDS) + [1] * len(self.single_letters) + [0] * len(self.groups)
        lengths += [1] * (GROUP_POSITIONS + OTHER_SYMBOLS)
        for left, right in self.merges:
            lengths.append(lengths[left] + lengths[right])
            if lengths[-1] > MAX_TOKEN_BYTES:
                raise ValueError(f"token {len(lengths) - 1} is longer than {MAX_TOKEN_BYTES:,} bytes")
        return ByteTable.from_lengths(lengths, CONTROL_IDS)


def is_published_bese(record: dict[str, Any]) -> bool:
    return record.get("tokenizer_type") == "bese_bpe"


def parse_published_bese(record: dict[str, Any]) -> PublishedBese:
    """Check a parsed file and return what it describes. Raise ValueError with the cause."""
    singles, groups = typed_field(record, "single_letters", str), typed_field(record, "groups", list)
    if not all(isinstance(group, str) and 0 < len(group) <= GROUP_POSITIONS for group in groups):
        raise ValueError(f"each group must be a string of 1 to {GROUP_POSITIONS} letters")
    if sorted(singles + "".join(groups)) != list(string.ascii_lowercase):
        raise ValueError("its single letters and groups must hold each of a to z once")
    base_size = len(CONTROL_IDS) + len(singles) + len(groups) + GROUP_POSITIONS + OTHER_SYMBOLS

    merges = []
    for token, entry in enumerate(typed_field(record, "merges", list), base_size):
        match entry:
            case [[int(left), int(right)], int(made)] if made == token:
                if not all(len(CONTROL_IDS) <= part < token for part in (left, right)):
                    raise ValueError(f"token {token} joins {left} and {right}, which are not earlier tokens")
                merges.append((left, right))
            case _:
                raise ValueError(f"the merge for token {token} should read [[left, right], {token}]")
    sizes = {"base_vocab_size": base_size, "num_merges": len(merges), "vocab_size": base_size + len(merges)}
    for key, size in sizes.items():
        if record.get(key, size) != size:
            raise ValueError(f'"{key}" is {record[key]!r}, but its contents make {size}')
    return PublishedBese(singles, tuple(groups), merges)
