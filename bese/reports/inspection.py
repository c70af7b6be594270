"""Describe a tokenizer or a shard folder, as JSON and as text."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bese.display import Table, count_of, number, quoted
from bese.errors import visible
from bese.formats.shard import SPLITS
from bese.shards.folder import ShardFolder
from bese.tokenizers import Tokenizer
from bese.tokenizers.models.bpe import BpeModel

Facts = dict[str, Any]


def describe_tokenizer(tokenizer: Tokenizer) -> Facts:
    table = tokenizer.byte_table()
    bpe = tokenizer.model if isinstance(tokenizer.model, BpeModel) else None
    return {
        "description": tokenizer.description,
        "vocab_size": tokenizer.vocab_size,
        "alphabet": bpe.alphabet.name if bpe else None,
        "split": tokenizer.split,
        "transform": tokenizer.transform,
        "cross_words_after": bpe.bpe.cross_words_after if bpe else None,
        "lossless": tokenizer.lossless,
        "bos_id": tokenizer.bos_id,
        "special_tokens": tokenizer.special_tokens,
        "trained_on": tokenizer.provenance and tokenizer.provenance.to_record(),
        "vocab": tokenizer.vocab,
        "bytes": (table.base_bytes + table.has_leading_space).tolist(),
        "merges": tokenizer.merges,
        "merged_ids": bpe.bpe.ids[bpe.bpe.spelling.size :].tolist() if bpe else [],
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
    # The column has a fixed width, because the longest piece may have hundreds of characters.
    lines += ["", "    id  bytes  piece"]
    for token, (piece, length) in enumerate(zip(pieces, facts["bytes"], strict=True)):
        lines.append(f"{token:6}  {length:5}  {piece:20}  {made_of.get(token, '')}".rstrip())
    return "\n".join(lines)


def describe_shards(path: Path) -> Facts:
    folder, splits = ShardFolder.open_complete(path), {}
    streams = {split: folder.stream(split) for split in SPLITS}
    for split, stream in streams.items():
        names = zip(folder.names(split), stream.files, strict=True)
        splits[split] = {
            "documents": stream.count_documents() if stream.index else None,
            "tokens": stream.tokens,
            "source_bytes": None,
            "shards": [{"file": name, "tokens": file.tokens} for name, file in names],
        }
    if folder.manifest:
        return json.loads(folder.manifest.to_json())
    dtype = max(streams.values(), key=lambda stream: stream.tokens).dtype
    layout = {"shard_format": folder.format.name, "id_type": dtype.name}
    return {"tokenizer": None, "splits": splits, "layout": layout}


def shards_as_text(facts: Facts, title: str = "", source_names: Sequence[str] = ()) -> str:
    """Return a summary and a table of the splits. The default title is the tokenizer's file name."""
    lines = ["There is no manifest. `bese verify --tokenizer FILE` counts the documents and bytes."]
    if tokenizer := facts["tokenizer"]:
        lines = [
            f"{title or tokenizer['file']}: {tokenizer['description']}, "
            f"{'lossless' if tokenizer['lossless'] else 'LOSSY'}"
        ]
        if facts["lossy_source"]:
            lines.append(f"The text came through a LOSSY tokenizer ({facts['lossy_source']}).")
    if layout := facts.get("layout"):
        lines.append(f"These are {layout['shard_format']} shards of {layout['id_type']} ids.")
        if "eos_id" in layout:
            lines[-1] += f" EOS (id {layout['eos_id']}) closes each document."
        if layout.get("sidecars"):
            lines[-1] += " Sidecar files count the validation tokens' bytes."
    lines = [*map(visible, lines), _splits_table(facts["splits"]).to_text()]
    return "\n".join(lines + (_selection_lines(facts, source_names) if "selection" in facts else []))


def _selection_lines(facts: Facts, names: Sequence[str]) -> list[str]:
    """Say what each source gave to training, and what was dropped."""
    sources, selection, dropped = facts["sources"], facts["selection"], facts["dropped"]
    lines, total = [], max(facts["splits"]["train"]["tokens"], 1)
    if len(sources) > 1 or sources[0].get("epochs", 1) > 1:
        names = names if len(names) == len(sources) else [str(place + 1) for place in range(len(sources))]
        rows = [
            [
                name,
                *map(number, (head, source["documents"], source["tokens"])),
                f"{source['tokens'] / total:.2%}",
                f"{source['epochs']:.2f}" if "epochs" in source else "under 1",
            ]
            for name, head, source in zip(names, selection["heads"], sources, strict=True)
        ]
        header = ["source", "val documents", "train documents", "train tokens", "share", "epochs"]
        lines += ["", Table(header, rows).to_text()]
    leaks = {
        "drop": f"Dropped {count_of(dropped['leaks'], 'leak')} of validation text.",
        "keep": "Any leaks of validation text are KEPT.",
        "published": "The challenge's documents are as published.",
    }
    said = [leaks.get(selection["leaks"], "Leaks of validation text were not looked for.")]
    said += [f"Dropped {count_of(dropped['duplicates'], 'duplicate')}."] * selection["dedup"]
    said += [f"Shuffled with seed {selection['shuffle']}."] if "shuffle" in selection else []
    return [*lines, " ".join(said)]


def _splits_table(splits: Facts) -> Table:
    rows = [
        [
            name,
            *map(number, (len(split["shards"]), split["documents"], split["tokens"], split["source_bytes"])),
        ]
        for name, split in splits.items()
    ]
    return Table(["split", "shards", "documents", "tokens", "source bytes"], rows)
