"""Folders as other entrants write them, with the figures of the challenge's baseline."""

import json
import math

import pytest
from click.testing import CliRunner

from bese.cli.main import cli
from bese.errors import InputError
from bese.submission import check_record

CODE = "raise SystemExit('the checker must not run this')\n".ljust(47_642, "#")
LOG = """\
    log0(f"final_int8_zlib_roundtrip_exact val_loss:{{q_val_loss:.8f}} val_bpb:{{q_val_bpb:.8f}}")
# final_int8_zlib_roundtrip val_loss:1.0 val_bpb:0.5
val_loader:shards pattern=./data/fineweb_val_*.bin tokens:62021632
world_size:8 grad_accum_steps:1
seed:{seed}
step:13780/20000 val_loss:2.0606 val_bpb:1.2172 train_time:{train_ms}ms step_avg:43.54ms
Serialized model: 67224983 bytes
Code size: 47642 bytes
Total submission size: 67272625 bytes
Serialized model int8+zlib: {model} bytes (payload:17178912)
final_int8_zlib_roundtrip val_loss:{loss:.4f} val_bpb:{bpb:.4f} eval_time:{eval_ms}ms
final_int8_zlib_roundtrip_exact val_loss:{loss:.8f} val_bpb:{bpb:.8f}
"""
VAL_BYTES = 151_080_363
NATS_PER_BPB = math.log(2) * VAL_BYTES / 62_021_632
SCORES = {1: 1.2234, 2: 1.2244, 3: 1.2254}
CLAIMS = {
    "author": "An entrant",
    "name": "Baseline",
    "track": "10min_16mb",
    "val_bpb": 1.2244,
    "val_bpb_std": 0.001,
    "bytes_code": 47_642,
    "bytes_total": 15_863_489,
    "seeds": [1, 2, 3],
}


def log_text(seed, bpb, nats_per_bpb=NATS_PER_BPB, **figures):
    usual = {"train_ms": 600_038, "eval_ms": 1401, "model": 15_815_847}
    return LOG.format(seed=seed, bpb=bpb, loss=bpb * nats_per_bpb, **(usual | figures))


def write_record(folder, claims=None, scores=SCORES, **figures):
    folder.mkdir()
    (folder / "README.md").write_text("# Baseline\n")
    (folder / "train_gpt.py").write_text(CODE)
    (folder / "submission.json").write_text(json.dumps(CLAIMS | (claims or {})))
    for seed, bpb in scores.items():
        (folder / f"train_seed{seed}.log").write_text(log_text(seed, bpb, **figures))
    return folder


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "2026-03-17_A name with spaces"


def findings(report, status):
    return "\n".join(f"{item.code}: {item.message}" for item in report.findings if item.status == status)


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
        ({"val_bpb": 1.2241}, {}, "val_bpb is 1.2241, but the mean of 3 log(s) is 1.224400"),
        ({"val_bpb": 1.2172}, {}, "from before quantization"),
        ({"val_bpb": None}, {}, "no val_bpb is stated"),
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
    assert findings(check_record(folder), "failed").startswith("files: missing")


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
    for warning in "took train_gpt_sota.py", "unpacks itself", "bytes_code is 47,642":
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
