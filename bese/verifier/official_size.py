"""With no source at hand, hold shards that claim to be the challenge's validation set against its size."""

from bese.formats.official import OFFICIAL_DOCUMENTS, OFFICIAL_SET, OLDER_SET
from bese.formats.shard import DEFAULT_PREFIX
from bese.verifier.causes import percent_off
from bese.verifier.claims import Claims
from bese.verifier.report import Report
from bese.verifier.tally import Tally

OFFICIAL_FOLDER_START = "fineweb10B_"
NEAR = 0.25  # Known miscounts reach 22%.


def check_official_size(claims: Claims, val: Tally, val_docs: int | None, report: Report) -> None:
    if not val.claim.counts_bytes or not val.claim.stream.tokens:
        return
    if not (reason := _why_taken_for_official(claims, val, val_docs)):
        return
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
        f"{percent_off(counted, OFFICIAL_SET.bytes)}."
    )
    if claims.manifest:  # The manifest vouches for the count, so this is honestly another text.
        report.warn("not_official_size", f"{figures} Scores on it cannot be compared with the leaderboard's.")
        return
    report.fail(
        "not_official_size",
        f"{figures} The shards are taken for that set because {reason}. If they hold another, give its "
        "--corpus.",
    )
    report.correction_factor = counted / OFFICIAL_SET.bytes


def _why_taken_for_official(claims: Claims, val: Tally, val_docs: int | None) -> str:
    """The challenge's file names alone are no claim, since `bese export` gives them to any corpus."""
    if not any(shard.prefix.startswith(DEFAULT_PREFIX) for shard in claims.folder.shards):
        return ""
    has_official_documents = OFFICIAL_DOCUMENTS in (val.documents, val_docs)
    is_near = abs(val.counted_bytes / OFFICIAL_SET.bytes - 1) <= NEAR
    if claims.manifest:
        return "they have its documents" if has_official_documents and is_near else ""
    if has_official_documents:
        return f"they have its name and its {OFFICIAL_DOCUMENTS:,} documents"
    if claims.folder.path.resolve().name.startswith(OFFICIAL_FOLDER_START):
        return "they and their folder have its names"
    return "they have its name and nearly its size" if is_near else ""
