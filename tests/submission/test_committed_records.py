from pathlib import Path

import pytest

from bese.submission import check_record

RECORDS = sorted(Path(__file__).parents[2].glob("records/*/*/"))


@pytest.mark.parametrize("folder", RECORDS, ids=lambda folder: folder.name)
def test_a_record_passes_and_quotes_no_corpus(folder):
    report = check_record(folder, val_bytes=1_489_515)
    assert report.ok and ("source", "ok") in [(one.code, one.status) for one in report.findings]
    readme = (folder / "README.md").read_text("utf-8")
    assert "not leaderboard scores" in readme and "documents that differ" not in readme
