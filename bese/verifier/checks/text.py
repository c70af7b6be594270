"""Check that the shards hold the corpus, and report what they lose of it."""

from bese.display import count_of
from bese.tokenizers import Tokenizer
from bese.verifier.comparison import Comparison
from bese.verifier.inputs import Inputs
from bese.verifier.losses import LOSS_KINDS, estimate_lost_bits
from bese.verifier.report import LostText, Report
from bese.verifier.shard_digests import first_documents, replace_bad_ids
from bese.verifier.stats import SplitStats
from bpe_fast import Batch

LONG_TEXT_BYTES = 5000
EASIER_TEXT = "The model predicts an easier text, so its score cannot be compared with a lossless one."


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
