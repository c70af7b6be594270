"""Findings that need no source: BOS, id range, and the manifest's own figures."""

from pathlib import Path

import numpy as np

from bese.display import count_of
from bese.formats.manifest import Manifest
from bese.formats.shard import MAX_VOCAB_SIZE
from bese.verifier.digests import decode_documents, in_range
from bese.verifier.report import Report
from bese.verifier.tally import Tally

PROBE_TOKENS = 1 << 16
USUAL_SLACK = 0.05  # another encoder for the same vocabulary may differ by about 0.01


def check_bos_and_ids(tally: Tally, report: Report) -> None:
    claim = tally.claim
    if not claim.has_documents:
        report.fail(
            "missing_bos", f"the {tally.name} shards have no BOS (id {claim.bos}), so they hold no documents."
        )
    elif claim.stream.tokens and claim.stream.read(0, 1)[0] != claim.bos:
        report.fail("missing_bos", f"the {tally.name} shards do not begin with BOS (id {claim.bos}).")
    elif tally.joins_documents and tally.other_text:
        report.fail(
            "missing_bos",
            f"{tally.name} document {tally.faults[0].document:,} runs on past its end, with no BOS.",
        )
    if tally.stray_ids:
        report.fail(
            "id_out_of_range",
            f"the {tally.name} shards hold {count_of(tally.stray_ids, 'id')} beyond the vocabulary of "
            f"{claim.id_limit:,}, up to {tally.highest_id}. They are damaged, or another tokenizer made "
            "them.",
        )


def check_manifest(manifest: Manifest, tally: Tally, report: Report) -> None:
    entry, stream = manifest.splits[tally.name], tally.claim.stream
    listed = {shard.file: (shard.tokens, shard.crc32) for shard in entry.shards}
    for path, tokens, checksum in zip(
        stream.paths, np.diff(stream.starts).tolist(), tally.checksums, strict=True
    ):
        if (name := Path(path).name) not in listed:
            report.fail(
                "wrong_manifest", f"{name} is not in the manifest, yet a training script would read it."
            )
        elif listed[name] != (tokens, checksum):
            report.fail("wrong_checksum", f"{name} is not the shard that the manifest describes.")
    figures = {"documents": tally.documents, "tokens": stream.tokens}
    if tally.source_documents == entry.documents:
        figures["source_bytes"] = tally.source_bytes
    elif tally.claim.tokenizer and tally.claim.tokenizer.keeps_positions:
        figures["source_bytes"] = tally.counted_bytes
    for name, found in figures.items():
        if (claimed := getattr(entry, name)) != found:
            report.fail(
                "wrong_manifest",
                f"the manifest gives {tally.name} {claimed:,} {name.replace('_', ' ')}, not {found:,}.",
            )


def check_encoding(tally: Tally, report: Report) -> None:
    """With no source: would this tokenizer have written these ids for the text that they decode to?"""
    claim = tally.claim
    if (
        not claim.tokenizer
        or claim.tokenizer.defect
        or (not claim.tokenizer.lossless and claim.tokenizer.keeps_positions)
    ):
        return
    ids = claim.stream.read(0, PROBE_TOKENS)
    if len(ids) < 1000 or claim.tokenizer.specials.unk in ids:  # <unk> does not decode to its text
        return
    offsets = np.unique([0, *np.flatnonzero(ids == claim.bos), len(ids)])
    text, share = decode_documents(claim, in_range(ids, claim), offsets), 1.0
    for special_text in "text", "token":
        again, _ = claim.tokenizer.encode_documents(text, special_text)
        surplus = (
            np.bincount(ids, minlength=MAX_VOCAB_SIZE)
            - np.bincount(again, minlength=MAX_VOCAB_SIZE)[:MAX_VOCAB_SIZE]
        )
        share = min(share, surplus.clip(0).sum() / len(ids))
    if share > USUAL_SLACK:
        report.fail(
            "wrong_tokenizer",
            f"of the first {len(ids):,} {tally.name} tokens, {share:.0%} are not what this tokenizer writes "
            "for the text that they decode to. Another tokenizer made these shards.",
        )
