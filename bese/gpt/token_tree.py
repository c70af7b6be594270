"""What a model can know of its BPE: each token's parts, and the pairs of ids that the encoder never writes.

A token's right spine is itself, its right part, that part's right part, and so on. The left one is alike.
bese/tokenizers/token_tree.py describes a tokenizer in a few arrays, which a run's script holds and counts.
"""

import functools
import json
from collections import defaultdict

import numpy as np

MAX_SPINE = 16


def spines(parts: list[int]) -> list[list[int]]:
    """Return each token's spine, given each token's part on that side, or -1."""
    found = [[token] for token in range(len(parts))]
    for spine in found:
        while parts[spine[-1]] >= 0 and len(spine) < MAX_SPINE:
            spine.append(parts[spine[-1]])
    return found


@functools.lru_cache(maxsize=1)
def canonical_mask(token_tree: str) -> np.ndarray:
    """Return (previous id, next id), which is True where the tokenizer can never write that pair.

    While a BPE builds the token a, each token of a's right spine is its last one for a time. So if x on a's
    right spine can merge with y on b's left spine before either is used up, the pair (a, b) never comes out.
    """
    tree = json.loads(token_tree)
    left, right, size = tree["left"], tree["right"], len(tree["left"])
    ranks = [token + offset if left[token] >= 0 else -1 for token, offset in enumerate(tree["rank_offsets"])]

    def tokens_by_edge(parts: list[int]) -> dict[int, np.ndarray]:
        """For each x, list the tokens with x on their spine, each with the rank at which x is used up."""
        found = defaultdict(list)
        for spine in spines(parts):
            for edge, until in zip(spine, [1 << 30, *(ranks[token] for token in spine)], strict=False):
                found[edge].append((spine[0], until))
        return {edge: np.array(entries).T for edge, entries in found.items()}

    @functools.cache
    def symbols(token: int) -> tuple[int, ...]:
        return symbols(left[token]) + symbols(right[token]) if left[token] >= 0 else (token,)

    merges = [(left[token], right[token], ranks[token]) for token in range(size) if left[token] >= 0]
    if tree["any_parts"]:  # SentencePiece joins any two tokens whose texts make a third.
        ids = {symbols(token): token for token in range(size)}
        cuts = (
            (text[:at], text[at:], ranks[token]) for text, token in ids.items() for at in range(len(text))
        )
        merges = [(ids[x], ids[y], rank) for x, y, rank in cuts if x in ids and y in ids]

    # A pair is 1 if some merge would have joined it, and 2 if that merge even crosses the split's pieces.
    conflicts, ending, starting = np.zeros((size, size), np.int8), tokens_by_edge(right), tokens_by_edge(left)
    for x, y, rank in merges:
        if rank > max(ranks[x], ranks[y]):  # Of two merges with one rank, the left one comes first.
            firsts, seconds = ending[x][0, ending[x][1] > rank], starting[y][0, starting[y][1] >= rank]
            conflicts[np.ix_(firsts, seconds)] = 1 + (rank >= tree["crosses_pieces_from"])
    # `needs` gives the conflict that rules a pair out. It is 2 where a piece may end between the two tokens.
    return conflicts >= np.array(tree["needs"], np.int8)[:, tree["start_class"]][tree["end_class"]]
