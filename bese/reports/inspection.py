"""What is inside a tokenizer or a shard folder, as JSON and as text."""

import json
from pathlib import Path
from typing import Any

from bese.corpus.shard_folder import list_all_shards
from bese.display import Table, number, quoted
from bese.formats.shard import count_shard_tokens
from bese.tokenizers import Tokenizer
from bese.tokenizers.bpe import BpeTokenizer

Facts = dict[str, Any]


def describe_tokenizer(tokenizer: Tokenizer) -> Facts:
    table, bpe = tokenizer.byte_table(), tokenizer if isinstance(tokenizer, BpeTokenizer) else None
    return {
        "description": tokenizer.description,
        "vocab_size": tokenizer.vocab_size,
        "alphabet": bpe.alphabet.name if bpe else None,
        "split": tokenizer.split,
        "lossless": tokenizer.lossless,
        "bos_id": tokenizer.bos_id,
        "special_tokens": tokenizer.special_tokens,
        "trained_on": tokenizer.provenance and tokenizer.provenance.to_record(),
        "vocab": tokenizer.vocab,
        "bytes": (table.base_bytes + table.has_leading_space).tolist(),
        "merges": tokenizer.merges,
        "merged_ids": bpe.model.ids[bpe.model.spelling.size :].tolist() if bpe else [],
    }


def tokenizer_as_text(facts: Facts) -> str:
    lines = [
        f"{facts['description']}, {'lossless' if facts['lossless'] else 'LOSSY'}; BOS is {facts['bos_id']}"
    ]
    if trained := facts["trained_on"]:
        lines.append(f"trained on {trained['documents']:,} documents, with {trained['held_out']:,} held out")
    pieces = [quoted(piece) for piece in facts["vocab"]]
    made_of = dict.fromkeys(facts["special_tokens"].values(), "special")
    for rank, (token, (left, right)) in enumerate(zip(facts["merged_ids"], facts["merges"], strict=True), 1):
        made_of[token] = f"merge {rank}: {left} {pieces[left]} + {right} {pieces[right]}"
    # Not padded to the longest piece, which may be a run of hundreds of characters.
    lines += ["", "    id  bytes  piece"]
    for token, (piece, length) in enumerate(zip(pieces, facts["bytes"], strict=True)):
        lines.append(f"{token:6}  {length:5}  {piece:20}  {made_of.get(token, '')}".rstrip())
    return "\n".join(lines)


def describe_shards(folder: Path) -> Facts:
    manifest, shards = list_all_shards(folder)
    splits = {}
    for split, paths in shards.items():
        entries: list[Facts] = [{"file": path.name, "tokens": count_shard_tokens(path)} for path in paths]
        tokens = sum(entry["tokens"] for entry in entries)
        splits[split] = {"documents": None, "tokens": tokens, "source_bytes": None, "shards": entries}
    return json.loads(manifest.to_json()) if manifest else {"tokenizer": None, "splits": splits}


def shards_as_text(facts: Facts, title: str = "") -> str:
    """The title is by default the name of the tokenizer's file."""
    lines = ["no manifest: `bese verify` with their tokenizer counts these shards' documents and bytes"]
    if tokenizer := facts["tokenizer"]:
        lines = [
            f"{title or tokenizer['file']}: {tokenizer['description']}, "
            f"{'lossless' if tokenizer['lossless'] else 'LOSSY'}"
        ]
        if facts["lossy_source"]:
            lines.append(f"The text came through a LOSSY tokenizer ({facts['lossy_source']}).")
    return "\n".join([*lines, _splits_table(facts["splits"]).to_text()])


def _splits_table(splits: Facts) -> Table:
    rows = [
        [
            name,
            *map(number, (len(split["shards"]), split["documents"], split["tokens"], split["source_bytes"])),
        ]
        for name, split in splits.items()
    ]
    return Table(["split", "shards", "documents", "tokens", "source bytes"], rows)
