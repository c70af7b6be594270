"""Look in a record for signs that its validation text was trained on.

Only the shards can show that it was not, and a record holds none. So this check never passes.
"""

import fnmatch
import re
from pathlib import PurePath

from bese.formats.files import read_file, text_encoding
from bese.formats.official import OFFICIAL_SET
from bese.submission.folder import RecordFolder
from bese.submission.logs import LoggedRun
from bese.submission.matching import runs_of_same_seed
from bese.submission.report import RecordReport, Status

# One script made this many CaseOps shards with 80% of the validation documents in them (parameter-golf 2127).
LEAKY_SHARD_COUNT = 1499
LEAK_IN_LABEL = re.compile(r"\bleak", re.IGNORECASE)
# `bese verify` writes these lines into the README of a record that bese packed.
LEAKS_IN_README = re.compile(
    r"^- Validation documents in the (training shards|tokenizer's text): (at least [\d,]+)", re.M
)


def check_leaks(record: RecordFolder, runs: list[LoggedRun], report: RecordReport) -> None:
    stated, counts = record.claims.fields.get("leaks"), _find_counts_in_readme(record)
    # The challenge's own shards repeat a few validation documents, and stay as published.
    in_shards = None if stated == "published" else counts.get("training shards")
    if shown := next(filter(None, map(_find_validation_in_training, runs)), None):
        report.add("failed", "leak", shown)
    elif in_shards:
        status: Status = "warning" if OFFICIAL_SET.has_bytes(report.implied_bytes or 0) else "failed"
        report.add(
            status, "leak", f"by its README, {in_shards} validation documents are in the training shards"
        )
    elif kept := next((run for run in runs if _is_labelled_leaky(run)), None):
        # The label says that leaks were allowed. `pack` may since have found that there are none.
        status = "warning" if stated == "none" else "failed"
        report.add(status, "leak", f"{kept.name} labels its score: {kept.label}")
    elif in_tokenizer := counts.get("tokenizer's text"):
        report.add(
            "warning", "leak", f"by its README, the tokenizer learned {in_tokenizer} validation documents"
        )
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


def _is_labelled_leaky(run: LoggedRun) -> bool:
    return bool(
        LEAK_IN_LABEL.search(re.sub(r"tokenizer \([^()]*\)", "", run.label))
    )  # A file may have any name.


def _find_validation_in_training(run: LoggedRun) -> str | None:
    train, val = (run.shard_patterns.get(split) for split in ("train", "val"))
    if train and (re.search(r"_val_[^/]*$", train) or (val and "val" in val and fnmatch.fnmatch(val, train))):
        return f"{run.name} trains on {PurePath(train).name}, which names the validation shards"
    return None


def _find_counts_in_readme(record: RecordFolder) -> dict[str, str]:
    path = record.path / "README.md"
    content = read_file(path, "README") if path.is_file() else b""
    return dict(LEAKS_IN_README.findall(content.decode(text_encoding(content), errors="replace")))
