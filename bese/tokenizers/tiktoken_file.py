"""tiktoken's file: a line for each token, with its bytes in base64 and its rank, which is also its id."""

import base64
import itertools
import re

from bese.tokenizers.base import Tokenizer
from bese.tokenizers.models.bpe import BpeModel, foreign_bpe
from bese.tokenizers.specials import CONTROL_NAMES, Specials
from bpe_fast import Model

TIKTOKEN_PATTERNS = {
    "none": r"(?s:.+)",
    "gpt2": r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
    "cl100k": r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
}
LINE = re.compile(rb"([A-Za-z0-9+/]+={0,2})[ \t]+(\d{1,9})\s")
MAX_TOKEN_BYTES = 2048  # finding a token's merge takes quadratic time


def parse_tiktoken(content: bytes, split: str) -> Tokenizer:
    """Raises ValueError with the cause."""
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(content.splitlines(), 1):
        if line.strip():
            fields = LINE.fullmatch(line.strip() + b"\n")
            if not fields or len(fields[1]) % 4:
                raise ValueError(f"line {number} is not base64 and a rank")
            if ranks.setdefault(base64.b64decode(fields[1]), int(fields[2])) != int(fields[2]):
                raise ValueError(f"line {number} repeats a token")
    byte_ids, merges, merged_ids = derive_merges(ranks)
    taken = set(ranks.values())
    free_ids = itertools.islice(
        (token for token in itertools.count() if token not in taken), len(CONTROL_NAMES)
    )
    bpe = Model(merges, split=split, ids=[*byte_ids, *merged_ids])
    return Tokenizer(foreign_bpe(bpe, Specials.standard(list(free_ids))))


def derive_merges(ranks: dict[bytes, int]) -> tuple[list[int], list[tuple[int, int]], list[int]]:
    """The file holds no merges. A token's is the last step when the lower ranks encode its bytes."""
    numbers = {bytes([byte]): byte for byte in range(256)}
    if missing := numbers.keys() - ranks.keys():
        raise ValueError(f"it lacks {len(missing)} of the 256 bytes")
    merges = []
    for token in sorted(ranks.keys() - numbers.keys(), key=ranks.__getitem__):
        if len(token) > MAX_TOKEN_BYTES:
            raise ValueError(f"token {ranks[token]} is longer than the limit of {MAX_TOKEN_BYTES:,} bytes")
        parts, never = [bytes([byte]) for byte in token], len(numbers)
        while len(parts) > 2:
            order = [numbers.get(left + right, never) for left, right in itertools.pairwise(parts)]
            at = order.index(min(order))
            if order[at] == never:
                raise ValueError(f"token {ranks[token]} cannot be made by merging two tokens of lower rank")
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        merges.append((numbers[parts[0]], numbers[parts[1]]))
        numbers[token] = len(numbers)
    ids = [ranks[token] for token in numbers]
    return ids[:256], merges, ids[256:]


def write_tiktoken(tokenizer: BpeModel) -> bytes:
    if tokenizer.kind != "bpe":
        raise ValueError("tiktoken merges by rank, and WordPiece takes the longest match")
    lines = (
        b"%s %d\n" % (base64.b64encode(text), token)
        for token, text in sorted(tokenizer.token_bytes().items())
    )
    content = b"".join(lines)
    if parse_tiktoken(content, tokenizer.split).merges != tokenizer.merges:
        raise ValueError("its ids do not follow its merge order, and a rank must be both")
    return content
