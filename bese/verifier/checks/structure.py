"""Check the document marks, the ids' range, the manifest's figures, and that this tokenizer wrote the ids."""

import numpy as np

from bese.display import count_of
from bese.shards.layout import Marks
from bese.shards.manifest import Manifest
from bese.verifier.report import Report
from bese.verifier.shard_digests import first_documents, replace_bad_ids
from bese.verifier.stats import SplitStats

MAX_DIFFERING_SHARE = 0.05  # Another encoder for the same vocabulary may differ by about 0.01.
MIN_PROBE_TOKENS = 1000
MAX_UNKNOWN_SHARE = 0.01  # Each <unk> cuts the probe's text, which changes the ids beside it.


def check_marks(stats: SplitStats, report: Report) -> None:
    split, stream = stats.split, stats.split.stream
    if split.unmarked or stream.index:
        return
    opens = stream.marks.bos is not None or stream.marks.eos is None
    mark = "BOS" if opens else "EOS"
    if not split.has_documents:
        known = "that bese can recognize" if stream.cutting_mark is None else f"(id {stream.cutting_mark})"
        report.fail(
            "missing_bos",
            f"the {stats.name} shards have no {mark} {known}, so they hold no documents. Name the mark with "
            "--bos-id, or pass --bos-id none if they were written without one.",
        )
    elif opens and stream.tokens and stream.read(0, 1)[0] != stream.marks.bos:
        report.fail("missing_bos", f"the {stats.name} shards do not begin with BOS (id {stream.marks.bos}).")
    elif stats.joins_documents and stats.other_text:
        document = stats.wrong_examples[0].document
        report.fail(
            "missing_bos",
            f"{stats.name} document {document:,} runs on past its end, with no {mark}.",
        )


def check_ids(stats: SplitStats, report: Report) -> None:
    split = stats.split
    if stats.ids_out_of_range:
        report.fail(
            "id_out_of_range",
            f"the {stats.name} shards hold {count_of(stats.ids_out_of_range, 'id')} beyond the vocabulary of "
            f"{split.id_limit:,}, up to {stats.highest_id}. "
            "They are damaged, or another tokenizer made them.",
        )


def check_manifest(manifest: Manifest, names: list[str], stats: SplitStats, report: Report) -> None:
    entry, stream = manifest.splits[stats.name], stats.split.stream
    listed = {shard.file: (shard.tokens, shard.crc32) for shard in entry.shards}
    for name, file, checksum in zip(names, stream.files, stats.checksums, strict=True):
        if name not in listed:
            report.fail(
                "wrong_manifest", f"{name} is not in the manifest, yet a training script would read it."
            )
        elif listed[name] != (file.tokens, checksum):
            report.fail("wrong_checksum", f"{name} is not the shard that the manifest describes.")
    figures = {} if stats.is_compared_by_total else {"documents": stats.documents}
    figures["tokens"] = stream.tokens
    keeps_length = stats.split.tokenizer and stats.split.tokenizer.loss.keeps_positions
    if stats.source_documents == entry.documents:
        figures["source_bytes"] = stats.source_bytes
    elif stats.split.counts_bytes and keeps_length and not manifest.dropped_bytes:
        figures["source_bytes"] = stats.counted_bytes
    elif stats.split.counts_by_sidecar and manifest.layout and manifest.layout.sidecars:
        figures["source_bytes"] = max(stats.counted_bytes, entry.source_bytes)  # It may only fall short.
    for name, found in figures.items():
        if (claimed := getattr(entry, name)) != found:
            report.fail(
                "wrong_manifest",
                f"the manifest gives {stats.name} {claimed:,} {name.replace('_', ' ')}, not {found:,}.",
            )


def check_encoding(stats: SplitStats, report: Report) -> None:
    """With no source, ask whether this tokenizer would write these ids for the text that they decode to."""
    tokenizer = stats.split.tokenizer
    if not tokenizer or tokenizer.loss.defect or (not tokenizer.lossless and tokenizer.loss.keeps_positions):
        return
    ids, offsets = first_documents(stats.split)
    unknowns = np.flatnonzero(ids == tokenizer.specials.unk)
    if len(ids) < MIN_PROBE_TOKENS or len(unknowns) > MAX_UNKNOWN_SHARE * len(ids):
        return
    # <unk> does not decode to its text, so the text between two of them is taken as a document.
    ids, offsets = Marks(tokenizer.specials.unk).strip(ids, np.union1d(offsets, unknowns))
    ids, size = replace_bad_ids(ids, tokenizer.vocab_size), tokenizer.vocab_size
    text, share = tokenizer.decode_documents(ids, offsets), 1.0
    for special_text in "text", "token":
        again, _ = tokenizer.encode_documents(text, special_text)
        surplus = np.bincount(ids, minlength=size) - np.bincount(again, minlength=size)
        share = min(share, surplus.clip(0).sum() / len(ids))
    if share > MAX_DIFFERING_SHARE:
        report.fail(
            "wrong_tokenizer",
            f"of the first {len(ids):,} {stats.name} tokens, {share:.0%} are not what this tokenizer writes "
            "for the text that they decode to. Another tokenizer made these shards.",
        )
