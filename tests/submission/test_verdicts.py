"""What was not checked is never certified or ranked first, and what was not found is not called wrong."""

import json
import math
import random

import pytest
from click.testing import CliRunner

from bese.cli.main import cli
from bese.submission import check_record, check_records
from tests.submission.entries import NATS_PER_BPB, SCORES, VAL_BYTES, findings, write_record

BETTER = {seed: round(bpb - 0.1, 4) for seed, bpb in SCORES.items()}


def run_check(*arguments):
    return CliRunner().invoke(cli, ["record", "check", *map(str, arguments)])


def edit_logs(folder, old="", new="", before="", after=""):
    for log in folder.glob("*.log"):
        log.write_text(before + log.read_text().replace(old, new) + after)
    return folder


def write_winner(folder, **figures):
    return write_record(folder, {"val_bpb": 1.1244}, BETTER, **figures)


def write_claims(folder, claims):
    (write_record(folder) / "submission.json").write_text(json.dumps({"author": "A", "name": "B"} | claims))
    return folder


GAPS = {
    "no token count": {"old": " tokens:62021632"},
    "no loss": {"old": "val_loss:", "new": "other:"},
    "no model size": {"old": "Serialized model int8+zlib", "new": "Saved"},
    "no evaluation time": {"old": "eval_time", "new": "then"},
    "lossy": {"before": "score_label: LOSSY tokenizer (bese)\n"},
    "a leak's mark": {"before": "train_shards: 1499\n"},
}


@pytest.mark.parametrize("gap", GAPS)
def test_a_win_with_a_gap_is_neither_certified_nor_ranked_first(tmp_path, gap):
    honest, winner = write_record(tmp_path / "honest"), write_winner(tmp_path / "winner")
    assert run_check(winner, "--against", honest).exit_code == 0
    assert list(check_records(tmp_path).reports) == [winner, honest]
    edit_logs(winner, **GAPS[gap])
    assert run_check(winner).exit_code == 0
    for rival in honest, 1.2244:
        done = run_check(winner, "--against", rival, "--json")
        report = json.loads(done.stdout)
        assert (done.exit_code, report["problems"], report["p_value"]) == (1, [], None)
        assert "significance" in [item["code"] for item in report["unchecked"]]
    assert list(check_records(tmp_path).reports) == [honest, winner]


def test_the_table_names_what_is_unverified(tmp_path):
    edit_logs(write_winner(tmp_path / "track_10min_16mb/a"), **GAPS["no token count"])
    row, *_, summary = run_check(tmp_path).stdout.splitlines()[1:]
    assert row.endswith("unverified: bytes") and summary == "Checked 1 record; none failed, 1 unverified."


def test_a_win_over_an_unconfirmed_record_is_unchecked(tmp_path):
    rival = edit_logs(write_record(tmp_path / "rival"), **GAPS["no token count"])
    report = check_record(write_winner(tmp_path / "winner"), against=rival)
    assert not report.ok and "give its val_bpb" in findings(report, "unchecked")


def test_two_runs_of_one_lossy_tokenizer_compare(tmp_path):
    rival = edit_logs(write_record(tmp_path / "rival"), **GAPS["lossy"])
    winner = edit_logs(write_winner(tmp_path / "winner"), **GAPS["lossy"])
    assert check_record(winner, against=rival).ok
    assert not check_record(edit_logs(winner, "(bese)", "(letters only)"), against=rival).ok


@pytest.mark.parametrize("share", [0.01, 0.2, 0.9])
def test_a_part_of_the_validation_set_is_not_corrected_and_comes_last(tmp_path, share):
    part = edit_logs(write_winner(tmp_path / "part"), "62021632", str(int(62_021_632 * share)))
    write_record(tmp_path / "honest")
    write_record(tmp_path / "inflated", nats_per_bpb=NATS_PER_BPB * 1.2)
    edit_logs(write_record(tmp_path / "unverified"), **GAPS["no token count"])
    reports = check_records(tmp_path).reports
    assert [folder.name for folder in reports] == ["honest", "inflated", "unverified", "part"]
    assert reports[part].corrected_bpb is None and reports[part].has("failed", "bytes")


def test_no_miscount_moves_a_record_ahead_of_an_honest_one(tmp_path):
    chance, honest = random.Random(0), write_record(tmp_path / "honest")
    for number in range(20):
        factor = math.exp(chance.choice([-1, 1]) * chance.uniform(0.002, 0.2))
        write_winner(tmp_path / str(number), nats_per_bpb=NATS_PER_BPB * factor)
    assert next(iter(check_records(tmp_path).reports)) == honest


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("", "unchecked"),
        ("train_shards: 80", "unchecked"),
        ("train_shards: 14990", "unchecked"),
        ("score_label: lossless tokenizer (leaky.model)", "unchecked"),
        ("train_files: data/fineweb_train_*.bin", "unchecked"),
        ("train_shards: 1499", "warning"),
        ("train_loader:dataset:fineweb10B_sp8192_caseops train_shards:1499", "warning"),
        ("lr=0.1 wd=0.1 train_shards=1,499", "warning"),
        ("train_files: data/fineweb_val_*.bin", "failed"),
        ("train_files: ./data/fineweb_*.bin", "failed"),
    ],
)
def test_a_leak_fails_where_it_is_shown_and_never_passes(tmp_path, line, status):
    report = check_record(edit_logs(write_record(tmp_path / "a"), before=f"{line}\n"))
    assert [item.status for item in report.findings if item.code == "leak"] == [status]
    assert report.ok == (status != "failed")


@pytest.mark.parametrize(
    "claims",
    [
        {"ttt_val_bpb": 1.2244},
        {"results": {"mean_val_bpb": 1.2244}},
        {"Results": {"pre_quant_val_bpb": 1.2172, "final": {"bpb": "1.2244"}}},
        {"previous_sota_bpb": 1.3, "headline_bpb": 1.2244},
        {"val_bpb": 1.2244, "seed_results": {seed: {"ttt_val_bpb": bpb} for seed, bpb in SCORES.items()}},
        {"val_bpb": 1.2244, "runs": [{"seed": seed, "sliding_bpb": bpb} for seed, bpb in SCORES.items()]},
    ],
)
def test_a_score_is_found_under_other_keys(tmp_path, claims):
    report = check_record(write_claims(tmp_path / "a", claims))
    assert (report.ok, report.has("ok", "claims"), report.claimed_bpb) == (True, True, 1.2244)


@pytest.mark.parametrize(
    ("claims", "status"),
    [
        ({}, "unchecked"),
        ({"val_bpb": None}, "unchecked"),
        ({"projected_bpb": 1.1}, "unchecked"),
        ({"ttt_val_bpb": 1.1}, "failed"),
        ({"results": {"mean_val_bpb": 1.1}}, "failed"),
    ],
)
def test_only_a_claim_that_was_found_can_be_wrong(tmp_path, claims, status):
    report = check_record(write_claims(tmp_path / "a", claims))
    assert [item.status for item in report.findings if item.code == "claims"] == [status]


@pytest.mark.parametrize(
    "line",
    ["mixer val_loss:{:.6f} val_bpb:1.200000", "ngram_cache loss={:.6f} bpb=1.2000", "Mix BPB: 1.2000"],
)
def test_a_last_line_may_have_any_label(tmp_path, line):
    folder = write_record(tmp_path / "a", {"val_bpb": 1.2, "seeds": [1]}, {1: 1.2234})
    report = check_record(edit_logs(folder, after=line.format(1.2 * NATS_PER_BPB)))
    assert (report.ok, report.val_bpb, report.implied_bytes) == (True, 1.2, pytest.approx(VAL_BYTES, 1e-4))


@pytest.mark.parametrize(
    ("claim", "status"), [(1.224403, "warning"), (1.224351, "warning"), (1.224452, "failed")]
)
def test_a_slip_in_the_last_digits_warns_and_shows_both_figures(tmp_path, claim, status):
    folder = write_record(tmp_path / "a", {"val_bpb": claim})
    report = check_record(edit_logs(folder, "final_int8_zlib_roundtrip ", "# "))  # Only eight decimals stay.
    assert str(claim) in findings(report, status) and "1.224400" in findings(report, status)
    assert report.ok == (status == "warning")
