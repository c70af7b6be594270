"""Findings that need no source: the marks, the ids' range, and the manifest's own figures."""

import numpy as np

from bese.display import count_of
from bese.formats.manifest import Manifest
from bese.formats.marks import Marks
from bese.verifier.report import Report
from bese.verifier.shard_digests import first_documents, in_range
from bese.verifier.tally import Tally

USUAL_SLACK = 0.05  # another encoder for the same vocabulary may differ by about 0.01
MOST_UNKNOWNS = 0.01  # Each <unk> cuts the probe's text, which changes the ids beside it.


def check_marks(tally: Tally, report: Report) -> None:
    claim, stream = tally.claim, tally.claim.stream
    if claim.unmarked or stream.index:
        return
    opens = stream.marks.bos is not None or stream.marks.eos is None
    mark = "BOS" if opens else "EOS"
    if not claim.has_documents:
        known = "that can be told" if stream.cutting_mark is None else f"(id {stream.cutting_mark})"
        report.fail(
            "missing_bos",
            f"the {tally.name} shards have no {mark} {known}, so they hold no documents. Name the mark with "
            "--bos-id, or pass --bos-id none if they were written without one.",
        )
    elif opens and stream.tokens and stream.read(0, 1)[0] != stream.marks.bos:
        report.fail("missing_bos", f"the {tally.name} shards do not begin with BOS (id {stream.marks.bos}).")
    elif tally.joins_documents and tally.other_text:
        report.fail(
            "missing_bos",
            f"{tally.name} document {tally.faults[0].document:,} runs on past its end, with no {mark}.",
        )


def check_ids(tally: Tally, report: Report) -> None:
    claim = tally.claim
    if tally.stray_ids:
        report.fail(
            "id_out_of_range",
            f"the {tally.name} shards hold {count_of(tally.stray_ids, 'id')} beyond the vocabulary of "
            f"{claim.id_limit:,}, up to {tally.highest_id}. They are damaged, or another tokenizer made "
            "them.",
        )


def check_manifest(manifest: Manifest, names: list[str], tally: Tally, report: Report) -> None:
    entry, stream = manifest.splits[tally.name], tally.claim.stream
    listed = {shard.file: (shard.tokens, shard.crc32) for shard in entry.shards}
    for name, file, checksum in zip(names, stream.files, tally.checksums, strict=True):
        if name not in listed:
            report.fail(
                "wrong_manifest", f"{name} is not in the manifest, yet a training script would read it."
            )
        elif listed[name] != (file.tokens, checksum):
            report.fail("wrong_checksum", f"{name} is not the shard that the manifest describes.")
    figures = {} if tally.is_compared_by_total else {"documents": tally.documents}
    figures["tokens"] = stream.tokens
    keeps_length = tally.claim.tokenizer and tally.claim.tokenizer.loss.keeps_positions
    if tally.source_documents == entry.documents:
        figures["source_bytes"] = tally.source_bytes
    elif tally.claim.counts_bytes and keeps_length and not manifest.dropped_bytes:
        figures["source_bytes"] = tally.counted_bytes
    elif tally.claim.counts_by_sidecar and manifest.layout and manifest.layout.sidecars:
        figures["source_bytes"] = max(tally.counted_bytes, entry.source_bytes)  # It may only fall short.
    for name, found in figures.items():
        if (claimed := getattr(entry, name)) != found:
            report.fail(
                "wrong_manifest",
                f"the manifest gives {tally.name} {claimed:,} {name.replace('_', ' ')}, not {found:,}.",
            )


def check_encoding(tally: Tally, report: Report) -> None:
    """With no source, ask whether this tokenizer would write these ids for the text that they decode to."""
    tokenizer = tally.claim.tokenizer
    if not tokenizer or tokenizer.loss.defect or (not tokenizer.lossless and tokenizer.loss.keeps_positions):
        return
    ids, offsets = first_documents(tally.claim)
    unknowns = np.flatnonzero(ids == tokenizer.specials.unk)
    if len(ids) < 1000 or len(unknowns) > MOST_UNKNOWNS * len(ids):
        return
    # <unk> does not decode to its text, so the text between two of them is taken as a document.
    ids, offsets = Marks(tokenizer.specials.unk).strip(ids, np.union1d(offsets, unknowns))
    ids, size = in_range(ids, tokenizer.vocab_size), tokenizer.vocab_size
    text, share = tokenizer.decode_documents(ids, offsets), 1.0
    for special_text in "text", "token":
        again, _ = tokenizer.encode_documents(text, special_text)
        surplus = np.bincount(ids, minlength=size) - np.bincount(again, minlength=size)
        share = min(share, surplus.clip(0).sum() / len(ids))
    if share > USUAL_SLACK:
        report.fail(
            "wrong_tokenizer",
            f"of the first {len(ids):,} {tally.name} tokens, {share:.0%} are not what this tokenizer writes "
            "for the text that they decode to. Another tokenizer made these shards.",
        )
