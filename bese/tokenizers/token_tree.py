"""Describe a BPE for a model: each token's two parts and, for the canonical mask, which tokens can meet.

bese/gpt/token_tree.py turns the description into the mask. One false mask would be an infinite loss, so every
rule here errs towards leaving a pair alone.
"""

import itertools
import string
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from bese.errors import InputError
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.sentence_piece.model import SentencePieceModel
from bese.tokenizers.sentence_piece.vocabulary import BPE, NORMAL, UNUSED
from bpe_fast import reference
from bpe_fast.split import SPLITS
from bpe_fast.split.unicode_classes import CASELESS, LOWER, UPPER, character_classes

MAX_MASKED_IDS = 16384  # The mask has a byte for each pair.
EDGE_SYMBOLS = 12  # This many symbols at a token's end hold a character or a contraction.
# What it takes to rule out a pair of tokens: nothing, any merge between them, or one that crosses pieces.
IMPOSSIBLE, ANY_MERGE, CROSSING_MERGE, EXEMPT = range(4)
CONTRACTIONS = [
    "'" + "".join(letters)
    for word in ("s", "t", "re", "ve", "m", "ll", "d", "\u017f")  # The long s folds to s.
    for letters in itertools.product(*({letter, letter.upper()} for letter in word))
]
Symbols = tuple[int, ...]


def describe_tokens(tokenizer: Tokenizer, with_mask: bool) -> dict[str, Any]:
    """Return the arrays, by id. `left` and `right` are -1 for a token that no merge makes."""
    model, size = tokenizer.model, tokenizer.vocab_size
    if with_mask and size > MAX_MASKED_IDS:
        raise InputError(f"CANONICAL_MASK takes up to {MAX_MASKED_IDS:,} ids, not {size:,}. Set it to 0.")
    if isinstance(model, SentencePieceModel):
        vocabulary = model.vocabulary
        if vocabulary.proto.trainer_spec.model_type == BPE and UNUSED not in vocabulary.types:
            tree = _describe_sentencepiece(model)
            return tree if with_mask else {"left": tree["left"], "right": tree["right"]}
    elif isinstance(model, BpeModel) and model.kind == "bpe":
        left, right = [-1] * size, [-1] * size
        for token, parts in zip(model.bpe.ids[model.bpe.spelling.size :].tolist(), model.merges, strict=True):
            left[token], right[token] = parts
        if not with_mask:
            return {"left": left, "right": right}
        if model.bpe.ranks is None and not model.bpe.whole_pieces:
            return {"left": left, "right": right} | _describe_own_rules(model)
    raise InputError(
        f"{'CANONICAL_MASK' if with_mask else 'TREE_EMBEDDING'} does not know this tokenizer "
        f"({tokenizer.description}). Use a BPE from `bese train` or SentencePiece, or set it to 0."
    )


def parts_of_new_ids(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """Return the old ids that each further id of `new` joins, or [] unless `new` extends `old`."""
    size, model = old.vocab_size, new.model
    if not isinstance(model, BpeModel) or (old.transform, old.bos_id) != (new.transform, new.bos_id):
        return []
    halves = dict(zip(model.bpe.ids[model.bpe.spelling.size :].tolist(), model.merges, strict=True))
    new_ids = range(size, new.vocab_size)
    if new.vocab[:size] != old.vocab or not all(max(halves.get(token, [token])) < token for token in new_ids):
        return []
    parts = [[token] for token in range(size)]
    for token in new_ids:
        parts.append(parts[halves[token][0]] + parts[halves[token][1]])
    return parts[size:]


def _classes(ends: Sequence[Hashable], starts: Sequence[Hashable], need: Callable[[Any, Any], int]) -> dict:
    """Number the distinct ends and starts of the tokens, and tabulate `need` for each two."""
    end_numbers, start_numbers = (
        {key: at for at, key in enumerate(dict.fromkeys(keys))} for keys in (ends, starts)
    )
    return {
        "end_class": [end_numbers[end] for end in ends],
        "start_class": [start_numbers[start] for start in starts],
        "needs": [
            [EXEMPT if None in (end, start) else need(end, start) for start in start_numbers]
            for end in end_numbers
        ],
    }


def _describe_sentencepiece(model: SentencePieceModel) -> dict[str, Any]:
    """SentencePiece stores no merges and has no split. A token's parts come from encoding its text."""
    size, pieces = model.vocab_size, model.vocabulary.matchable(NORMAL)
    ids, scores = (
        {text: token for token, text in pieces.items()},
        [piece.score for piece in model.vocabulary.proto.pieces],
    )
    order = {
        score: rank for rank, score in enumerate(sorted({scores[token] for token in pieces}, reverse=True))
    }
    left, right, ranks = (
        [-1] * size,
        [-1] * size,
        dict.fromkeys((token for text, token in ids.items() if len(text) == 1), -1),
    )
    for text in sorted(ids, key=len):
        parts, token = list(text), ids[text]
        while len(parts) > 2:
            joined = [
                (-scores[ids[x + y]], at)
                for at, (x, y) in enumerate(itertools.pairwise(parts))
                if x + y in ids
            ]
            if not joined:
                break
            at = min(joined)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        # The mask's reasoning needs each token to rank after its parts. Any other token is left alone.
        if len(parts) == 2 and all(
            ranks.get(ids.get(part, -1), size) < order[scores[token]] for part in parts
        ):
            left[token], right[token], ranks[token] = ids[parts[0]], ids[parts[1]], order[scores[token]]
    kinds = [True if token in ranks else None for token in range(size)]
    return {
        "left": left,
        "right": right,
        "rank_offsets": [ranks[token] - token if left[token] >= 0 else 0 for token in range(size)],
        "any_parts": True,
        "crosses_pieces_from": size,
    } | _classes(kinds, kinds, lambda end, start: ANY_MERGE)


class Edge(NamedTuple):
    """One end of a token."""

    kinds: frozenset[str]  # what its character may be; see `_kind`
    symbol: int  # Only an alphabet with codes of several symbols needs it. Otherwise it is -1.


def _describe_own_rules(model: BpeModel) -> dict[str, Any]:
    bpe, codes = model.bpe, model.alphabet.spelling.codes
    base, merges = bpe.spelling.size, [(x, y) for x, y in bpe.merges.tolist()]
    first_late = bpe.size if bpe.cross_words_after is None else bpe.cross_words_after
    is_bytes, kernel = len(set(codes)) == 256 and bpe.spelling.longest == 1, _kernel(model.split)
    byte_of = {code[0]: byte for byte, code in enumerate(codes)}
    contractions = [tuple(bpe.spelling.spell(text.encode())) for text in CONTRACTIONS]
    contraction_ends = {
        reference.encode(piece, merges[: first_late - base], base)[-1] for piece in contractions
    }

    def edge(symbols: Symbols, is_end: bool) -> Edge | None:
        symbol = symbols[-1 if is_end else 0]
        if is_bytes:
            if symbol not in byte_of:
                return None
            return Edge(frozenset([_edge_kind(bytes(byte_of[part] for part in symbols), is_end)]), -1)
        shared = _share_end if is_end else _share_start
        kinds = frozenset(
            _kind(chr(byte)) if byte < 128 else "" for byte, code in enumerate(codes) if shared(code, symbols)
        )
        return Edge(kinds, symbol) if any(symbol in code for code in codes) else None

    heads: list[Symbols] = [(symbol,) for symbol in range(base)]
    tails = heads.copy()
    for x, y in merges[: first_late - base]:
        heads.append((heads[x] + heads[y])[:EDGE_SYMBOLS])
        tails.append((tails[x] + tails[y])[-EDGE_SYMBOLS:])
    width = EDGE_SYMBOLS if is_bytes else bpe.spelling.longest
    known_starts = {head: edge(head, False) for head in {head[:width] for head in heads}}
    known_ends = {tail: edge(tail, True) for tail in {tail[-width:] for tail in tails}}
    starts, ends = (
        [known_starts[head[:width]] for head in heads],
        [known_ends[tail[-width:]] for tail in tails],
    )
    for token, end in enumerate(ends):  # A piece may end after a contraction, though a letter follows.
        # o200k keeps the contraction in the word's piece, so its last token is not known.
        in_word = kernel == "o200k" and any(_share_end(tails[token], piece) for piece in contractions)
        if end and (in_word or token in contraction_ends):
            ends[token] = end._replace(kinds=frozenset([""]))
    for x, y in merges[first_late - base :]:  # Pieces matter only to the early tokens at a late one's edges.
        starts.append(starts[x])
        ends.append(ends[y])
    if model.whole_characters:  # A byte may come from a merged token that was spelled out again.
        for code in codes[128:]:
            starts[code[0]] = ends[code[0]] = None

    inner_pairs = {pair for code in codes for pair in itertools.pairwise(code)}
    closing, opening = {code[-1] for code in codes}, {code[0] for code in codes}

    def need(end: Edge, start: Edge) -> int:
        if not is_bytes and not (end.symbol in closing and start.symbol in opening):
            return ANY_MERGE if (end.symbol, start.symbol) in inner_pairs else IMPOSSIBLE
        in_one_piece = all(
            _in_one_piece(model.split, *kinds) for kinds in itertools.product(end.kinds, start.kinds)
        )
        return ANY_MERGE if in_one_piece else CROSSING_MERGE

    def by_id(values: Sequence[Any], others: Any) -> list[Any]:
        value_of = dict(zip(bpe.ids.tolist(), values, strict=True))
        return [value_of.get(token, others) for token in range(model.vocab_size)]

    offsets = by_id([rank - token for rank, token in enumerate(bpe.ids.tolist())], 0)
    rules = {"rank_offsets": offsets, "any_parts": False, "crosses_pieces_from": first_late}
    return rules | _classes(by_id(ends, None), by_id(starts, None), need)


def _share_start(first: Symbols, second: Symbols) -> bool:
    return first[: len(second)] == second[: len(first)]


def _share_end(first: Symbols, second: Symbols) -> bool:
    return first[-len(second) :] == second[-len(first) :]


def _kernel(split: str) -> str | None:
    """Return the family of a split, None if it cuts nowhere, or "" for a user's pattern."""
    return SPLITS[split].kernel if split in SPLITS else ""


def _kind(character: str) -> str:
    """Return the kind of a character, or "" if no rule knows it."""
    if character in " /":
        return character
    if character in string.punctuation or character in string.digits:
        return "digit" if character.isdigit() else "punctuation"
    return {LOWER: "lower", UPPER: "upper", CASELESS: "caseless"}.get(character_classes()[ord(character)], "")


def _edge_kind(text: bytes, is_end: bool) -> str:
    """Return the kind of the last or first character, or "part" if the text stops or starts inside one."""
    character = text.decode(errors="surrogateescape")[-1 if is_end else 0]
    if not "\udc80" <= character <= "\udcff":
        return _kind(character)
    # At an end, a lone continuation byte could complete a character. At a start, it is what "part" means.
    is_part = (
        any(byte >= 0xC0 and at < (byte >= 0xE0) + (byte >= 0xF0) + 1 for at, byte in enumerate(text[:-4:-1]))
        if is_end
        else text[0] < 0xC0
    )
    return "part" if is_part else ""


def _in_one_piece(split: str, end: str, start: str) -> bool:
    """Return True if the split never cuts between characters of these two kinds."""
    kernel, letters, marks = _kernel(split), ("lower", "upper", "caseless"), ("punctuation", "/")
    if not kernel:
        return kernel is None
    if end in letters and start in letters:
        return kernel != "o200k" or start != "upper" or end == "upper"
    if start == "digit":
        return split == "gpt2" and end in ("digit", " ")
    if end == " ":
        return start in letters + marks
    # o200k lets slashes and line breaks trail other punctuation, and the piece ends with them.
    return end == start == "part" or (start in marks and end in marks and (kernel, end) != ("o200k", "/"))
