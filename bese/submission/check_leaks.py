"""Look in a record for signs that its validation text was trained on.

Only the shards can show that it was not, and a record holds none. So this check never passes.
"""

import fnmatch
import re

from bese.formats.files import read_file, text_encoding
from bese.formats.official import OFFICIAL_SET
from bese.submission.folder import RecordFolder
from bese.submission.logs import LoggedRun
from bese.submission.matching import runs_of_same_seed
from bese.submission.report import RecordReport, Status

# One script made this many CaseOps shards with 80% of the validation documents in them (parameter-golf 2127).
LEAKY_SHARD_COUNT = 1499
LEAK_IN_LABEL = re.compile(r"\bleak", re.IGNORECASE)
LEAK_IN_README = re.compile(
    r"^- Validation documents in the training shards: ((?:at least )?[1-9][\d,]*)", re.M
)


def check_leaks(record: RecordFolder, runs: list[LoggedRun], report: RecordReport) -> None:
    if shown := next(filter(None, map(_find_shown_leak, runs)), None):
        report.add("failed", "leak", shown)
    elif count := _find_count_in_readme(record):
        # The challenge's own shards repeat a few validation documents, and stay as published.
        status: Status = "warning" if OFFICIAL_SET.has_bytes(report.implied_bytes or 0) else "failed"
        report.add(status, "leak", f"by its README, {count} validation documents are in the training shards")
    elif marked := [
        other.name
        for run in runs
        for other in runs_of_same_seed(run, record)
        if other.counts.get("train_shards") == LEAKY_SHARD_COUNT and (other is run or not run.steps)
    ]:
        message = (
            f"{marked[0]} has {LEAKY_SHARD_COUNT} training shards, the mark of a CaseOps preparation that "
            "trains on 80% of the validation documents (parameter-golf issue 2127)"
        )
        report.add("warning", "leak", f"{message}; run `bese verify` on the shards")
    else:
        message = "only the shards show whether validation text was trained on; run `bese verify` on them"
        report.add("unchecked", "leak", message)


def _find_shown_leak(run: LoggedRun) -> str | None:
    if LEAK_IN_LABEL.search(re.sub(r"tokenizer \([^()]*\)", "", run.label)):  # A file may have any name.
        return f"{run.name} labels its score: {run.label}"
    train, val = (run.shard_patterns.get(split) for split in ("train", "val"))
    if train and (re.search(r"_val_[^/]*$", train) or (val and "val" in val and fnmatch.fnmatch(val, train))):
        return f"{run.name} trains on {train}, which names the validation shards"
    return None


def _find_count_in_readme(record: RecordFolder) -> str | None:
    """Return the leaks that the report of `bese verify` in the README counts."""
    path = record.path / "README.md"
    if not path.is_file() or record.claims.fields.get("leaks") == "published":
        return None
    content = read_file(path, "README")
    found = LEAK_IN_README.search(content.decode(text_encoding(content), errors="replace"))
    return found[1] if found else None
