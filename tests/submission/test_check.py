"""The verdict on one folder."""

import json
import random

import pytest
from click.testing import CliRunner

from bese.cli.main import cli
from bese.errors import InputError
from bese.submission import check_record
from tests.submission.entries import NATS_PER_BPB, SCORES, VAL_BYTES, findings, log_text, write_record


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "2026-03-17_A name with spaces"


def test_an_honest_record_passes_without_a_warning(folder):
    report = check_record(write_record(folder), against=1.30, val_bytes=VAL_BYTES)
    assert (findings(report, "failed"), findings(report, "warning")) == ("", "")
    assert (report.runs, report.bytes_total, report.val_bpb) == (3, 15_863_489, pytest.approx(1.2244))
    assert report.implied_bytes == pytest.approx(VAL_BYTES, rel=1e-4)


@pytest.mark.parametrize(
    ("claims", "figures", "problem"),
    [
        ({}, {"model": 16_000_001 - 47_642}, "1 over the cap"),
        ({}, {"train_ms": 600_100}, "time: the longest training took 600.1"),
        ({}, {"eval_ms": 601_000}, "time: the longest evaluation took 601.0"),
        (
            {},
            {"nats_per_bpb": NATS_PER_BPB * 1.218},
            "(+21.8%). If the text is the same, the score is really 1.4913",
        ),
        ({"val_bpb": 1.2241}, {}, "val_bpb is 1.2241, but the mean of 3 logs is 1.224400"),
        ({"val_bpb": 1.2172}, {}, "from before quantization"),
        ({"seed_results": {"2": {"val_bpb": 1.21}}}, {}, "seed 2 claims 1.21"),
    ],
)
def test_each_broken_rule_fails(folder, claims, figures, problem):
    report = check_record(write_record(folder, claims, **figures), val_bytes=VAL_BYTES)
    assert not report.ok
    assert problem in findings(report, "failed")


@pytest.mark.parametrize(
    ("claims", "figures"),
    [
        ({}, {"model": 16_000_000 - 47_642}),
        ({"val_bpb": "1.2244", "bytes_total": "15,863,489", "val_loss": None, "bytes_code": None}, {}),
        ({"seeds": {"seed_1": 1.2234, "seed_2": {"val_bpb": 1.2244}, "seed_3": None}}, {}),
        (
            {"seeds": None, "seed_results": [{"seed": seed, "val_bpb": bpb} for seed, bpb in SCORES.items()]},
            {},
        ),
        *(({"track": track}, {}) for track in ("track_10min_16mb", "10min-16mb", "record", None)),
        *(
            ({"track": track}, {"train_ms": 10**7})
            for track in ("non-record-16mb", "non_record", "unlimited")
        ),
    ],
)
def test_irregular_claims_are_understood(folder, claims, figures):
    report = check_record(write_record(folder, claims, **figures))
    assert (report.ok, report.runs) == (True, 3)


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("train.log", str.encode),
        ("logs/run 3.TXT", lambda text: text.replace("\n", "\r\n").encode("utf-16")),
        ("3.out", lambda text: text.replace("\n", "\n[rank0]: \x1b[32m").encode() + b"\xff"),
        ("3.log", lambda text: text.replace("final_int8_zlib_roundtrip", "quantized_ttt").encode()),
        ("3.log", lambda text: f"{text}sliding | val_bpb = 1.2254 | val_loss = 2.06904\n".encode()),
    ],
)
def test_irregular_logs_are_understood(folder, name, rewrite):
    log = write_record(folder) / "train_seed3.log"
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(rewrite(log.read_text()))
    log.unlink()
    report = check_record(folder)
    assert (report.ok, report.runs, report.val_bpb) == (True, 3, pytest.approx(1.2244))


@pytest.mark.parametrize("pattern", ["README.md", "submission.json", "train_gpt.py", "*.log"])
def test_a_missing_file_fails(folder, pattern):
    for path in write_record(folder).glob(pattern):
        path.unlink()
    assert findings(check_record(folder), "failed").startswith("files: the folder lacks")


def test_the_code_is_counted_as_shipped_and_never_run(folder):
    script = (
        f"import helper\nopen({str(folder / 'ran')!r}, 'w')\nexec(lzma.decompress(base64.b85decode(b'')))"
    )
    (write_record(folder) / "train_gpt.py").unlink()
    (folder / "train_gpt_sota.py").write_text(script)
    (folder / "helper.py").write_text("#" * 200_000)
    (folder / "plot.py").write_text("#" * 5)
    report = check_record(folder)
    assert (report.ok, report.bytes_total) == (False, 15_815_847 + 200_000 + len(script))
    for warning in "train_gpt_sota.py is read instead", "unpacks itself", "bytes_code is 47,642":
        assert warning in findings(report, "warning")
    assert not (folder / "ran").exists()


def test_the_best_seed_in_place_of_the_mean_is_pointed_out(folder):
    assert "is one run's" in findings(check_record(write_record(folder, {"val_bpb": 1.2234})), "warning")


def test_a_copied_log_is_not_another_seed(folder):
    write_record(folder, scores={})
    for seed in SCORES:
        (folder / f"train_seed{seed}.log").write_text(log_text("", 1.2244))
    report = check_record(folder, against=1.30)
    assert report.runs == 1
    assert "one run cannot show significance" in findings(report, "failed")


@pytest.mark.parametrize(("to_beat", "wins"), [(1.2270, False), (1.2310, False), (1.2320, True)])
def test_a_win_takes_the_margin_at_one_percent(folder, to_beat, wins):
    # 0.005 nats are 0.00295 bits per byte, and 6.965 standard errors 0.00402 more: the line is at 1.2314.
    assert check_record(write_record(folder), against=to_beat).ok == wins


def test_a_rival_folder_gives_its_spread_and_its_byte_count(folder, tmp_path):
    steady = write_record(tmp_path / "steady", scores={1: 1.2399, 2: 1.24, 3: 1.2401})
    noisy = write_record(tmp_path / "noisy", scores={1: 1.23, 2: 1.24, 3: 1.25})
    assert check_record(write_record(folder), against=steady).ok
    assert "significance" in findings(check_record(folder, against=noisy), "failed")
    inflated = write_record(tmp_path / "inflated", nats_per_bpb=1.8)
    assert "the other record's logs" in findings(check_record(inflated, against=steady), "failed")


def test_a_broken_submission_file_is_bad_input(folder):
    (write_record(folder) / "submission.json").write_text('{"val_bpb": ')
    with pytest.raises(InputError, match=r"submission\.json: it is not valid JSON"):
        check_record(folder)


@pytest.mark.parametrize(("against", "status"), [("1.3", 0), ("1.2", 1), ("nowhere", 2)])
def test_the_commands_exit_status(folder, against, status):
    done = CliRunner().invoke(
        cli, ["record", "check", str(write_record(folder)), "--json", "--against", against]
    )
    assert done.exit_code == status
    if status < 2:
        assert [problem["code"] for problem in json.loads(done.stdout)["problems"]] == [
            "significance"
        ] * status


@pytest.mark.parametrize(
    ("claims", "warning"),
    [
        ({"val_loss": 2.01}, "val_loss is 2.01"),
        ({"val_bpb_std": 0.0002}, "val_bpb_std is 0.0002"),
        ({"val_bpb": None, "val_loss": 1.2244}, "under the key val_loss"),
        ({"seeds": [1, 2, 3, 4]}, "seed 4 is listed"),
        ({"seeds": [1, 2, 9], "seed_results": [1.2234, 1.2244, 1.2254]}, "listed as seed 9 logs seed 3"),
        ({"bytes_total": 15_000_000}, "bytes_total is 15,000,000"),
    ],
)
def test_sloppy_bookkeeping_only_warns(folder, claims, warning):
    report = check_record(write_record(folder, claims))
    assert (report.ok, report.runs) == (True, 3)
    assert warning in findings(report, "warning")


@pytest.mark.parametrize(
    ("claim", "passes"),
    [
        ("1.2243", True),
        ("1.2242", False),
        ("1.224", True),
        ("1.2240", False),
        ("1.22", False),
        ("12244e-4", True),
    ],
)
def test_a_claim_may_be_off_by_one_in_its_last_place(folder, claim, passes):
    path = write_record(folder) / "submission.json"
    path.write_text(path.read_text().replace("1.2244", claim))
    assert check_record(folder).ok == passes


def test_runs_are_chosen_by_score_and_the_others_are_not_judged(folder):
    write_record(folder, {"seed_results": {seed: {"val_bpb": bpb} for seed, bpb in SCORES.items()}})
    ablation = log_text(1, 1.21, nats_per_bpb=2, model=17_000_000, train_ms=900_000)
    (folder / "a_seed1.log").write_text(ablation)
    report = check_record(folder)
    assert (report.ok, report.runs) == (True, 3)
    assert "the claim does not use a_seed1.log" in findings(report, "warning")


def test_scores_with_no_log_do_not_lower_the_mean(folder):
    claims = {"val_bpb": 1.2, "seed_results": {1: 1.2234, 2: 1.2244, 3: 1.2254, 4: 1.1268}}
    assert "claims: val_bpb is 1.2" in findings(check_record(write_record(folder, claims)), "failed")


def test_a_repeated_seed_adds_nothing_to_significance(folder):
    write_record(folder, scores={})
    (folder / "all.log").write_text("".join(log_text(7, bpb) for bpb in SCORES.values()))
    report = check_record(folder, against=1.3)
    assert (report.runs, report.seeds) == (3, 1)
    assert "one run cannot show significance" in findings(report, "failed")


@pytest.mark.parametrize(("model", "passes"), [(15_000_000, True), (16_000_000, False)])
def test_a_later_evaluation_takes_size_and_time_from_its_seed(folder, model, passes):
    write_record(folder, {"val_bpb": 1.2, "seed_results": {1: 1.2}, "seeds": [1]}, {1: 1.2234}, model=model)
    (folder / "again.txt").write_text(
        f"seed: 1\nttt val_loss:{1.2 * NATS_PER_BPB:.6f} val_bpb:1.200000 time:9s"
    )
    report = check_record(folder)
    assert (report.ok, report.bytes_total, report.train_seconds) == (passes, model + 47_642, 600.038)
    assert report.has("ok", "bytes")


@pytest.mark.parametrize(("compressible", "passes"), [(True, True), (False, False)])
def test_a_compressed_code_size_counts_if_it_is_believable(folder, compressible, passes):
    write_record(folder, model=15_960_000)
    filler = random.Random(0).randbytes(25_000 if compressible else 70_000).hex()
    (folder / "train_gpt.py").write_text(f"# {filler}".ljust(150_000))
    for log in folder.glob("*.log"):
        log.write_text(log.read_text() + "Code size (compressed): 27000 bytes\n")
    report = check_record(folder)
    assert (report.ok, report.bytes_total) == (passes, 15_960_000 + (27_000 if passes else 150_000))


def test_the_claim_may_be_the_mean_of_later_evaluations_alone(folder):
    write_record(folder, {"val_bpb": 1.202})
    for seed, bpb in {1: 1.200, 2: 1.201, 3: 1.205}.items():
        (folder / f"ttt_seed{seed}.txt").write_text(
            f"ttt val_loss:{bpb * NATS_PER_BPB:.6f} val_bpb:{bpb:.6f}"
        )
    report = check_record(folder)
    assert (report.ok, report.runs, report.bytes_total) == (True, 3, 15_863_489)


def test_imported_packages_count_as_code(folder):
    (write_record(folder) / "train_gpt.py").write_text("import os, parts.model")
    (folder / "parts").mkdir()
    (folder / "parts/model.py").write_text("#" * 200_000)
    assert "over the cap" in findings(check_record(folder), "failed")


@pytest.mark.parametrize(("ranks", "passes"), [(2, True), (8, False), (16, False)])
def test_long_training_on_fewer_gpus_only_warns(folder, ranks, passes):
    for log in write_record(folder, train_ms=2_400_000).glob("*.log"):
        log.write_text(log.read_text().replace("world_size:8", f"world_size:{ranks}"))
    report = check_record(folder)
    assert (report.ok, report.has("ok", "time")) == (passes, False)


def test_the_tracks_folder_decides_over_the_entrys_word(tmp_path):
    folder = write_record(tmp_path / "track_10min_16mb/entry", {"track": "non_record"}, train_ms=10**7)
    assert "time:" in findings(check_record(folder), "failed")


@pytest.mark.parametrize(
    ("code", "removed"),
    [
        ("size", "Serialized model int8"),
        ("time", "eval_time"),
        ("time", "train_time"),
        ("bytes", "val_loader"),
    ],
)
def test_what_one_log_leaves_out_is_unchecked_and_not_passed(folder, code, removed):
    log = write_record(folder) / "train_seed2.log"
    log.write_text("".join(line for line in log.read_text().splitlines(True) if removed not in line))
    report = check_record(folder)
    assert (report.ok, report.has("unchecked", code), report.has("ok", code)) == (True, True, False)


@pytest.mark.parametrize(
    "arguments", [{"folder": None}, {"against": -1}, {"against": [1]}, {"val_bytes": "9"}]
)
def test_a_wrong_argument_is_an_input_error(folder, arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        check_record(**({"folder": write_record(folder)} | arguments))
