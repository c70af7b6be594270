"""What a score was divided by. The expected figures follow from how each log was made."""

import math

import pytest

from bese.submission import check_record
from tests.submission.entries import NATS_PER_BPB, VAL_BYTES, findings, log_text, write_record


def write_on(folder, size, tokens=62_021_632, claims=None, extra=""):
    """Write a record whose scores were divided by `size` bytes."""
    write_record(folder, claims, nats_per_bpb=math.log(2) * size / tokens)
    for log in folder.glob("*.log"):
        log.write_text(extra + log.read_text().replace("62021632", str(tokens)))
    return folder


@pytest.mark.parametrize(
    ("factor", "passes"), [(1.0009, True), (0.9991, True), (1.0012, False), (0.97, False)]
)
def test_the_official_size_needs_no_flag(tmp_path, factor, passes):
    report = check_record(write_on(tmp_path / "a", VAL_BYTES * factor))
    assert (report.ok, report.has("ok", "bytes")) == (passes, passes)
    assert report.corrected_bpb == pytest.approx(1.2244 * (1 if passes else factor))


def test_the_message_says_how_far_the_score_is_flattered(tmp_path):
    failed = findings(check_record(write_on(tmp_path / "a", VAL_BYTES * 1.1)), "failed")
    assert "(+10.0%)" in failed and "really 1.3468" in failed and "flattered by 0.1224" in failed


def test_one_inflated_run_among_honest_ones_is_caught(tmp_path):
    folder = write_record(tmp_path / "a")
    (folder / "train_seed2.log").write_text(log_text(2, 1.2244, nats_per_bpb=NATS_PER_BPB * 1.002))
    assert "1 of the logs imply" in findings(check_record(folder), "failed")


def test_the_older_set_needs_both_its_tokens_and_its_bytes(tmp_path):
    older = check_record(write_on(tmp_path / "a", 155_769_746, tokens=63_779_840))
    assert older.ok and "older validation set" in findings(older, "warning") and not older.has("ok", "bytes")
    assert not check_record(write_on(tmp_path / "b", 155_769_746)).ok


@pytest.mark.parametrize(
    ("size", "track", "extra", "passes"),
    [
        (1_000_000, "non_record", "", True),
        (1_000_000, "10min", "hardware:CPU, 1 thread(s)\n", True),
        (1_000_000, "10min", "", False),
        (177_000_000, "non_record", "hardware:CPU, 1 thread(s)\n", False),
    ],
)
def test_a_folders_own_count_excuses_only_a_plainly_other_text(tmp_path, size, track, extra, passes):
    folder = write_on(tmp_path / "a", size, size // 3, {"track": track, "val_source_bytes": size}, extra)
    report = check_record(folder)
    assert (report.ok, report.has("ok", "bytes")) == (passes, False)
    assert check_record(folder, val_bytes=size).has("ok", "bytes")


def test_against_names_the_odd_record(tmp_path):
    honest = write_record(tmp_path / "honest")
    older = write_on(tmp_path / "older", 155_769_746, tokens=63_779_840)
    inflated = write_on(tmp_path / "inflated", VAL_BYTES * 1.177)
    for record, rival, status, message in [
        (honest, older, "warning", "the other record, older, is on the challenge's older validation set"),
        (older, honest, "warning", "this record is on the challenge's older validation set"),
        (honest, inflated, "warning", "the other record, inflated, is on another validation set"),
        (inflated, honest, "failed", "this record is on another validation set, or miscounts its bytes"),
    ]:
        report = check_record(record, against=rival)
        assert message in findings(report, status)
        assert not report.ok and report.has("unchecked", "significance")


def test_a_log_with_no_token_count_does_not_make_its_record_the_odd_one(tmp_path):
    log = write_record(tmp_path / "honest") / "train_seed1.log"
    log.write_text(log.read_text().replace("tokens:62021632", ""))
    report = check_record(log.parent, against=write_on(tmp_path / "older", 155_769_746, tokens=63_779_840))
    assert not report.faults() and "the other record, older, is on" in findings(report, "warning")


def test_an_inflated_score_wins_nothing(tmp_path):
    report = check_record(write_on(tmp_path / "a", VAL_BYTES * 1.177), against=1.3)
    assert report.has("unchecked", "significance") and report.p_value is None


@pytest.mark.parametrize(("counted", "passes"), [(990_000, True), (1_010_000, False)])
def test_a_lossy_tokenizer_may_count_fewer_bytes_than_its_source_but_not_more(tmp_path, counted, passes):
    claims = {"track": "non_record", "val_source_bytes": 1_000_000}
    extra = f"score_label: LOSSY tokenizer\nval_bytes: {counted}\n"
    assert check_record(write_on(tmp_path / "a", counted, 400_000, claims, extra)).ok == passes
