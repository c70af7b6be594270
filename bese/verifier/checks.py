"""Turn a finished comparison into findings, in the order in which the report lists them."""

import numpy as np

from bese.display import count_of
from bese.errors import InputError
from bese.shards.layout import Marks
from bese.shards.manifest import Manifest
from bese.tokenizers import Tokenizer
from bese.verifier import counts, validation
from bese.verifier.comparison import Comparison
from bese.verifier.inputs import MAX_IDS, Inputs
from bese.verifier.losses import LOSS_KINDS, estimate_lost_bits
from bese.verifier.report import LostText, Report, SplitReport
from bese.verifier.shard_digests import first_documents, replace_bad_ids
from bese.verifier.stats import DIFFERENCES_SHOWN, SplitStats
from bpe_fast import Batch

MAX_DIFFERING_SHARE = 0.05  # Another encoder for the same vocabulary may differ by about 0.01.
MIN_PROBE_TOKENS = 1000
MAX_UNKNOWN_SHARE = 0.01  # Each <unk> cuts the probe's text, which changes the ids beside it.
LONG_TEXT_BYTES = 5000
EASIER_TEXT = "The model predicts an easier text, so its score cannot be compared with a lossless one."


def run_checks(inputs: Inputs, comparison: Comparison, val_docs: int | None, report: Report) -> None:
    all_stats = comparison.val, comparison.train
    report.tokenizer = inputs.tokenizer.description if inputs.tokenizer else None
    for stats in all_stats:
        check_marks(stats, report)
        check_ids(stats, report)
    if not any(stats.split.stream.tokens for stats in all_stats):
        report.fail("no_documents", "the shards hold no tokens.")
    is_shuffled = validation.check_membership(comparison, val_docs, report)
    if comparison.source:
        _check_with_source(inputs, comparison, val_docs, is_shuffled, report)
    else:
        _check_without_source(inputs, comparison, val_docs, report)
    counts.check_table(inputs, all_stats, report)
    for stats in all_stats:
        report.splits[stats.name] = _summarize(stats, has_source=comparison.source is not None)
        counts.check_sidecar(stats, inputs.manifest is not None, report)
        counts.check_unknown_tokens(stats, report)
        if inputs.manifest:
            check_manifest(inputs.manifest, inputs.folder.names(stats.name), stats, report)
    if inputs.manifest:
        validation.check_sources(inputs.manifest, comparison, report)
    check_dropped_bytes(inputs, comparison, report)
    if comparison.val.split.stream.tokens:
        validation.add_fingerprints(comparison, report)
        validation.check_leaks(inputs, comparison, report)
    if comparison.corpus_has_more:
        validation.note_rest_of_corpus(comparison, val_docs, report)
    report.unchecked = _list_unchecked(inputs, comparison, report)


def _check_with_source(
    inputs: Inputs, comparison: Comparison, val_docs: int | None, is_shuffled: bool, report: Report
) -> None:
    val, train = comparison.val, comparison.train
    transformed = is_transformed(val) or is_transformed(train)
    # Validation documents in another order are already reported, and each would look miscounted.
    all_stats = [train] if is_shuffled else [val, train]
    for stats in all_stats:
        if stats.is_compared_by_total:
            _check_by_total(stats, comparison, val_docs, report)
            continue
        lacks_sidecar = val.split.counts_by_sidecar and not stats.split.counts_by_sidecar
        if lacks_sidecar and (transformed or not stats.split.counts_bytes) and stats.split.stream.tokens:
            report.notes.append(f"The {stats.name} shards have no sidecar, so their counts are not judged.")
        else:
            counts.check_against_source(stats, report)
        check_text(stats, transformed, report)
    if transformed:
        report.warn(
            "transformed_text",
            "the counts follow the source, and so do the letters and digits, but the tokens spell another "
            "text. Nothing here shows that this transform can be undone.",
        )
    elif val.is_compared_by_total or train.is_compared_by_total:
        check_normalization(comparison, report)
    elif inputs.tokenizer:
        check_round_trip(inputs, comparison, report)
    if train.ends_cut:
        report.notes.append("The last training document is cut short, as a token budget does.")
    wrong = val.wrong_examples + train.wrong_examples
    report.differences = (wrong or val.normalized_examples + train.normalized_examples)[:DIFFERENCES_SHOWN]
    scored = val if val.documents or val.is_compared_by_total else train
    if scored.split.counts_bytes and scored.source_bytes and (scored.is_aligned or scored.has_total):
        report.correction_factor = scored.counted_bytes / scored.source_bytes


def _check_by_total(stats: SplitStats, comparison: Comparison, val_docs: int | None, report: Report) -> None:
    if stats is comparison.val:
        is_whole_corpus = not comparison.corpus_has_more and not comparison.train.split.stream.tokens
        counts.check_total(stats, val_docs is not None or is_whole_corpus, report)
    elif val_docs is not None or comparison.val.has_documents or report.ok:
        # In any other case, nothing shows where in the source the training split starts.
        counts.check_total(stats, False, report)


def _check_without_source(
    inputs: Inputs, comparison: Comparison, val_docs: int | None, report: Report
) -> None:
    for stats in comparison.val, comparison.train:
        counts.check_against_tokenizer(stats, inputs.manifest is not None, report)
        if report.ok:
            check_encoding(stats, report)
    is_official = counts.check_official_size(inputs, comparison.val, val_docs, report)
    if report.ok and not (is_official or inputs.tokenizer):
        raise InputError(
            f"{inputs.folder.path}: nothing here can show that these byte counts are right. Give the text "
            "with --corpus, or the shards' --tokenizer."
        )
    declared = inputs.manifest.tokenizer if inputs.manifest else inputs.tokenizer
    if declared and not declared.lossless:
        report.notes.append("This kind of tokenizer is LOSSY; the source would show how much it loses.")
    note_case_folding(comparison.val if comparison.val.split.stream.tokens else comparison.train, report)


def _list_unchecked(inputs: Inputs, comparison: Comparison, report: Report) -> list[str]:
    names = [name for split in report.splits.values() for name, value in vars(split).items() if value is None]
    fields = ["lossless"]
    if report.validation_token_fingerprint:
        fields += ["validation_fingerprint", "validation_in_training", "validation_in_tokenizer"]
    names += [name for name in fields if getattr(report, name) is None]
    all_stats = comparison.val, comparison.train
    matches_source = comparison.source and all(
        stats.is_aligned and not stats.wrong_examples for stats in all_stats
    )
    has_index = any(stats.split.stream.index for stats in all_stats)
    marks_are_checked = inputs.manifest or (matches_source and not has_index)
    if not marks_are_checked or any(stats.split.unmarked for stats in all_stats):
        names.append("bos_count")
    if comparison.val.split.id_limit == MAX_IDS:
        names.append("id_range")
    return list(dict.fromkeys(names))


def _summarize(stats: SplitStats, has_source: bool) -> SplitReport:
    split = stats.split
    compared = has_source and stats.has_documents
    return SplitReport(
        None if stats.is_compared_by_total else stats.documents,
        split.stream.tokens,
        stats.source_bytes if compared or stats.has_total else None,
        stats.counted_bytes if split.counts_bytes or not split.stream.tokens else None,
        stats.exact if compared and split.tokenizer else None,
    )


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


def is_transformed(stats: SplitStats) -> bool:
    """Return True if the counts follow the source though the tokens spell it otherwise, as with markers."""
    if stats.is_case_folded:
        return False
    return bool(stats.blame and stats.other_text and not stats.miscounted and not stats.is_other_corpus)


def check_text(stats: SplitStats, transformed: bool, report: Report) -> None:
    tokenizer = stats.split.tokenizer
    # A tokenizer's defect garbles spaces, and the check of the counts reports it.
    explained = transformed or (tokenizer and tokenizer.loss.defect)
    if stats.is_other_corpus or (stats.other_text and not explained):
        documents = count_of(stats.documents, f"{stats.name} document")
        cause = "The shards are of another corpus, order, split or tokenizer."
        if stats.is_case_folded:
            cause = "The cause: case folding. The text lost its capitals before it was tokenized."
        report.fail(
            "wrong_text",
            f"{stats.other_text:,} of {documents} decode to neither the source nor its normalized form. "
            f"{cause}",
        )
    if stats.name == "train" and stats.documents > stats.source_documents:
        report.fail(
            "wrong_corpus",
            f"the train shards hold {count_of(stats.documents, 'document')}, and the corpus has only "
            f"{stats.source_documents:,} for them.",
        )


def check_round_trip(inputs: Inputs, comparison: Comparison, report: Report) -> None:
    val, train, tokenizer = comparison.val, comparison.train, inputs.tokenizer
    assert tokenizer and comparison.source
    exact, documents = val.exact + train.exact, val.documents + train.documents
    if not documents or val.is_other_corpus or train.is_other_corpus:
        return  # Another corpus says nothing about this tokenizer.
    report.lossless = exact == documents
    if not val.changed + train.changed:
        return
    growth = val.normalized_bytes + train.normalized_bytes - val.source_bytes - train.source_bytes
    change = ""
    if growth:
        change += f" Its normalization leaves {abs(growth):,} {'more' if growth > 0 else 'fewer'} bytes."
    if _folds_case(tokenizer):
        change += " It applies case folding, so the model never has to predict a capital."
    report.warn(
        "lossy_tokenizer",
        f"the tokenizer is lossy: {exact:,} of {count_of(documents, 'document')} decode exactly. "
        f"{EASIER_TEXT}{change}",
    )
    if inputs.manifest and inputs.manifest.tokenizer.lossless:
        report.fail("wrong_manifest", "the manifest calls the tokenizer lossless, and it is not.")
    if growth <= 0 or report.ok:  # Otherwise the alignment would take inserted markers for losses.
        sample = comparison.source.sample()
        bits = estimate_lost_bits(sample, tokenizer.normalize(sample), tokenizer.loss.keeps_positions)
        lost = dict(zip(LOSS_KINDS, (val.losses + train.losses).tolist(), strict=True))
        report.loss = LostText(lost, bits / max(sample.size, 1), sample.size)


def check_normalization(comparison: Comparison, report: Report) -> None:
    """Where only totals are compared, the source alone shows whether the tokenizer is lossy on it."""
    val, train = comparison.val, comparison.train
    if changed := val.normalized_documents + train.normalized_documents:
        report.lossless = False
        documents = count_of(val.source_documents + train.source_documents, "document")
        report.warn(
            "lossy_tokenizer",
            f"the tokenizer is lossy: its normalization changes {changed:,} of {documents}. {EASIER_TEXT}",
        )


def check_dropped_bytes(inputs: Inputs, comparison: Comparison, report: Report) -> None:
    """A dropped byte leaves no trace in the shards, so only the source or the manifest can tell of it."""
    if dropped := comparison.val.dropped_bytes + comparison.train.dropped_bytes:
        report.warn(
            "dropped_bytes",
            f"the vocabulary cannot spell {count_of(dropped, 'byte')} of the source, which the shards leave "
            "out.",
        )
    elif inputs.manifest and inputs.manifest.dropped_bytes:
        dropped_then = count_of(inputs.manifest.dropped_bytes, "byte")
        report.warn(
            "dropped_bytes", f"the manifest says that the tokenizer dropped {dropped_then} of the source."
        )


def note_case_folding(stats: SplitStats, report: Report) -> None:
    """With no source, a long text with no capital is the only sign of case folding."""
    tokenizer = stats.split.tokenizer
    if tokenizer and _folds_case(tokenizer):
        report.notes.append(
            "The tokenizer applies case folding, so the model never has to predict a capital."
        )
    elif tokenizer:
        ids, offsets = first_documents(stats.split)
        text = b"".join(
            tokenizer.decode_documents(replace_bad_ids(ids, tokenizer.vocab_size), offsets).to_list()
        )
        if len(text) >= LONG_TEXT_BYTES and text.islower():
            report.notes.append(
                f"The first {len(text):,} bytes of {stats.name} hold no capital, as after case folding. "
                "Only the source can show whether case was lost."
            )


def _folds_case(tokenizer: Tokenizer) -> bool:
    lower, upper = tokenizer.normalize(Batch.of([b"the case", b"The CASE"])).to_list()
    return lower == upper
