"""Find the span of the source that each token stands for.

Our own stages know that: each id has a length, and a transform records where its bytes came from. Hugging
Face's files may run in a library that tells us only the ids. There we normalize the source one character at
a time, and look for each token's text in the result.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bese.tokenizers.added_tokens import AddedToken

CLUSTER = r"(?s).[\p{M}\u1160-\u11ff]{0,30}"  # A normalizer may join these characters.
WORD = r"(?s)[^\s\p{P}!-/:-@\[-`{-~]+|."
SPACES = r"\s*"
ANCHOR = "|"  # Between two of these, a normalizer neither strips a character nor puts a space before it.
MAX_SKIPPED = 256  # bytes that a pre-tokenizer may have removed between two tokens, apart from white space

Normalize = Callable[[list[str]], list[str]]


class TokenForms(NamedTuple):
    """This says how a vocabulary's tokens appear in the normalized text."""

    texts: Sequence[bytes]  # by id, without any mark for the start or the end of a word
    unknown: int | None = None
    unknown_is_word: bool = False  # <unk> stands for a whole word, as in WordPiece.
    drops_spaces: bool = False  # The pre-tokenizer removes white space, so a token's space is not the text's.


def widen_to_characters(text: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return byte spans [tokens, 2] of a UTF-8 text, each widened to whole characters."""
    starts = character_starts(text)
    first = starts[np.searchsorted(starts, spans[:, 0], "right") - 1]
    return np.stack([first, starts[np.searchsorted(starts, spans[:, 1])]], axis=1)


def character_starts(text: np.ndarray) -> np.ndarray:
    """Return where each character of a UTF-8 text starts, and then where the text ends."""
    return np.append(np.flatnonzero(text >> 6 != 0b10), len(text))


def spans_of_lengths(lengths: np.ndarray) -> np.ndarray:
    stops = np.cumsum(lengths, dtype=np.int64)
    return np.stack([stops - lengths, stops], axis=1)


def find_spans(
    source: bytes, ids: list[int], forms: TokenForms, added: Sequence[AddedToken], normalize: Normalize
) -> np.ndarray:
    """Return each token's byte span [tokens, 2] in the source, as Hugging Face's library would give it."""
    tokens = [forms.texts[token] for token in ids]
    if not forms.drops_spaces and b"".join(tokens) == source:
        return spans_of_lengths(np.array(list(map(len, tokens)), np.int64))
    text, origins = _normalize_with_origins(source.decode(errors="surrogateescape"), normalize)
    by_id = {token.id: token for token in added}
    spans, at = np.zeros((len(ids), 2), np.int64), 0
    for number, (token, form) in enumerate(zip(ids, tokens, strict=True)):
        entry = by_id.get(token)
        if entry and not text.startswith(form, at):
            form = _to_bytes(_normalize_clusters([entry.text], normalize)[0]) or form
        start = at
        if not text.startswith(form, at) or not form or (forms.drops_spaces and form[:1] == b" "):
            form = form.lstrip(b" ")
            start = _skip_spaces(text, at)
        if token == forms.unknown and not (entry and text.startswith(form, start)):
            start = _skip_spaces(text, at) if forms.drops_spaces else at
            stop = _end_of_unknown(text, start, forms, ids[number + 1 : number + 2])
        elif (found := text.find(form, start, start + len(form) + _reach(form))) >= 0:
            start, stop = found, found + len(form)
        else:
            stop = start
        if entry:
            start = at if entry.lstrip and _skip_spaces(text, at) >= start else start
            stop = _skip_spaces(text, stop) if entry.rstrip else stop
        # An inserted space gets the span of the character after it.
        spans[number], at = (origins[start, 0], origins[max(stop - 1, start), 1]), stop
    return spans


def trim_spaces(text: str, spans: list[tuple[int, int]], forms: list[bytes], has_prefix: bool) -> None:
    """Leave each token's outer spaces out of its span, as a post-processor with `trim_offsets` does."""
    for number, ((start, stop), form) in enumerate(zip(spans, forms, strict=True)):
        form = form or text[start:stop].encode()
        leading, trailing = len(form) - len(form.lstrip(b" ")), len(form) - len(form.rstrip(b" "))
        if not (has_prefix and leading == 1 and start == 0):
            start = min(start + leading, stop)
        spans[number] = start, max(stop - trailing, start) if stop >= trailing else stop


def _normalize_with_origins(source: str, normalize: Normalize) -> tuple[bytes, np.ndarray]:
    """Return the normalized text, and the byte span of the source character behind each of its bytes.

    A character that a cluster gains belongs to the source character that added it. The text's end gets an
    empty span.
    """
    clusters = _compile(CLUSTER).findall(source)
    prefixes = list({cluster[:size] for cluster in set(clusters) for size in range(1, len(cluster) + 1)})
    normal = dict(zip(prefixes, _normalize_clusters(prefixes, normalize), strict=True))
    places: dict[str, list[int]] = {}
    for cluster in set(clusters):
        owners: list[int] = []
        for place in range(len(cluster)):
            owners += [place] * (len(normal[cluster[: place + 1]]) - len(owners))
        sizes = (len(_to_bytes(character)) for character in normal[cluster])
        places[cluster] = [owner for owner, size in zip(owners, sizes, strict=False) for _ in range(size)]
    firsts = itertools.accumulate(map(len, clusters), initial=0)
    characters = [
        first + place for first, cluster in zip(firsts, clusters, strict=False) for place in places[cluster]
    ]
    bounds = spans_of_lengths(np.array([*(len(_to_bytes(character)) for character in source), 0]))
    return _to_bytes("".join(map(normal.__getitem__, clusters))), bounds[[*characters, len(source)]]


def _normalize_clusters(clusters: list[str], normalize: Normalize) -> list[str]:
    anchored = normalize([f"{ANCHOR}{cluster}{ANCHOR}" for cluster in clusters])
    return [text.partition(ANCHOR)[2].rpartition(ANCHOR)[0] for text in anchored]


@functools.cache
def _compile(pattern: str) -> Any:
    import regex  # An export seldom needs it, and waits for each import.

    return regex.compile(pattern)


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _reach(form: bytes) -> int:
    """A lone byte of a character could be found in any other character, so it must stand right here."""
    return 0 if len(form) == 1 and not form.isascii() else MAX_SKIPPED


def _end_of_match(pattern: str, text: bytes, at: int) -> int:
    """Return where a pattern for a run of characters ends, without decoding the rest of the text."""
    size = 16
    while True:
        found = _compile(pattern).match(text[at : at + size].decode(errors="surrogateescape"))
        length = len(_to_bytes(found[0])) if found else 0
        if length < size - 4:
            return at + length
        size *= 4


def _skip_spaces(text: bytes, at: int) -> int:
    return _end_of_match(SPACES, text, at)


def _end_of_unknown(text: bytes, start: int, forms: TokenForms, following: list[int]) -> int:
    if forms.unknown_is_word:
        return _end_of_match(WORD, text, start)
    form = forms.texts[following[0]] if following else b""
    stop = min(start + 1, len(text))
    while stop < len(text):
        if text[stop] >> 6 != 0b10 and (
            following == [forms.unknown]
            or (form and text.startswith(form, stop))
            or (forms.drops_spaces and _skip_spaces(text, stop) > stop)
        ):
            break
        stop += 1
    return stop
