"""With no source, check the size of shards that claim to be the challenge's validation set."""

from bese.formats.official import OFFICIAL_DOCUMENTS, OFFICIAL_SET, OLDER_SET
from bese.formats.shard import DEFAULT_PREFIX
from bese.verifier.checks.causes import describe_gap
from bese.verifier.inputs import Inputs
from bese.verifier.report import Report
from bese.verifier.tally import Tally

OFFICIAL_FOLDER_START = "fineweb10B_"
NEAR = 0.25  # Known miscounts reach 22%.


def check_official_size(inputs: Inputs, val: Tally, val_docs: int | None, report: Report) -> bool:
    """Return True if the shards were taken for the official set, and so had a size to be compared with."""
    reason = (
        val.split.counts_bytes and val.split.stream.tokens and _why_taken_for_official(inputs, val, val_docs)
    )
    if reason:
        _compare_size(inputs, val, reason, report)
    return bool(reason)


def _compare_size(inputs: Inputs, val: Tally, reason: str, report: Report) -> None:
    counted = val.counted_bytes
    if OFFICIAL_SET.has_bytes(counted):
        report.notes.append(f"The count agrees with the {OFFICIAL_SET.bytes:,} bytes of {OFFICIAL_SET.name}.")
        if val.has_documents and val.documents != OFFICIAL_DOCUMENTS:
            report.warn(
                "not_official_size",
                f"val has {val.documents:,} documents, and {OFFICIAL_SET.name} has {OFFICIAL_DOCUMENTS:,}.",
            )
        return
    if OLDER_SET.has_bytes(counted):
        report.warn(
            "not_official_size",
            f"val has the size of {OLDER_SET.name}. Its scores cannot be compared with those on the "
            "official one.",
        )
        return
    figures = (
        f"val counts {counted:,} bytes, and {OFFICIAL_SET.name} has {OFFICIAL_SET.bytes:,}"
        f"{describe_gap(counted, OFFICIAL_SET.bytes)}."
    )
    if inputs.manifest:  # The manifest vouches for the count, so this is another text.
        report.warn("not_official_size", f"{figures} Scores on it cannot be compared with the leaderboard's.")
        return
    report.fail(
        "not_official_size",
        f"{figures} The shards are taken for that set because {reason}. If they hold another, give its "
        "--corpus.",
    )
    if counted >= (1 - NEAR) * OFFICIAL_SET.bytes:  # A far smaller count is of other text, or of a part.
        report.correction_factor = counted / OFFICIAL_SET.bytes


def _why_taken_for_official(inputs: Inputs, val: Tally, val_docs: int | None) -> str:
    """Return why the shards are taken for the official set, or "" if they are not.

    The challenge's file names alone are no reason, since `bese export` gives them to any corpus.
    """
    if not any(shard.prefix.startswith(DEFAULT_PREFIX) for shard in inputs.folder.shards):
        return ""
    has_official_documents = OFFICIAL_DOCUMENTS in (val.documents, val_docs)
    is_near = abs(val.counted_bytes / OFFICIAL_SET.bytes - 1) <= NEAR
    if inputs.manifest:
        return "they have its documents" if has_official_documents and is_near else ""
    if has_official_documents:
        return f"they have its name and its {OFFICIAL_DOCUMENTS:,} documents"
    if inputs.folder.path.resolve().name.startswith(OFFICIAL_FOLDER_START):
        return "their files and their folder are named like it"
    return "they have its name and nearly its size" if is_near else ""
