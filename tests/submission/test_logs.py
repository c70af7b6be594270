"""The forms of log that entrants write, and damaged files."""

import json
import math
import random

import pytest

from bese.errors import InputError
from bese.submission import check_record
from bese.submission.logs import parse_log
from tests.submission.entries import SCORES, log_text, write_record

ECHO = f'''"""We reach
final val_loss:1.0 val_bpb:0.5
"""
import os
def order():
    seed = 0
    seed=0
if __name__ == "__main__":
    main()

{"=" * 100}
'''


def figures(run):
    scores = [(score.bpb.value, score.loss and score.loss.value) for score in run.final_scores.values()]
    return run.counts, scores, run.train_seconds, run.eval_seconds


@pytest.mark.parametrize(
    "prefix",
    [
        *("", "1776142360.538 ", "[rank0]:", "[19:23:20] ", "2026-04-13 10:00:01,123 - INFO - ", "\x1b[32m"),
        *("0: ", "INFO:root:", "2026-04-13 10:00:01,123 - train - INFO - ", "trainer-1  | "),
    ],
)
@pytest.mark.parametrize("opening", ["", ECHO, "Hyperparameters:\n  seed: 5\n" + ECHO])
def test_prefixes_and_echoed_source_change_nothing(prefix, opening):
    text = log_text(5, 1.2).split("\n", 2)[2]
    (plain,), (run,) = parse_log(text, "a"), parse_log(f"\n{opening}{text}".replace("\n", f"\n{prefix}"), "a")
    assert figures(run) == figures(plain) and run.seed == 5


@pytest.mark.parametrize("between", ["", ECHO])
def test_a_file_may_hold_several_runs(between):
    runs = parse_log("".join(between + log_text(seed, bpb) for seed, bpb in SCORES.items()), "all.txt")
    assert {run.seed: run.last_score.bpb.value for run in runs} == SCORES
    assert runs[2].name == "all.txt (run 3)"


@pytest.mark.parametrize(
    ("line", "is_final"),
    [
        ("quantized_ttt val_loss:2.0 val_bpb:1.25 eval_time:368074ms", True),
        ("ttt_sliding:done val_loss=2.0 val_bpb=1.25 elapsed=409.8s", True),
        ("final_eval stride:64 val_loss:2.0 val_bpb:1.25", True),
        ("Quantized BPB (no XSA): 1.25", True),
        ("final_int6 val_bpb:1.25", True),
        ("EMA BPB (no XSA): 1.25", False),
        ("DIAGNOSTIC post_ema val_loss:2.0 val_bpb:1.25", False),
        ("pre-quantization val_loss:2.0 val_bpb:1.25", False),
        ("4000/20000 val_loss: 2.0 val_bpb: 1.25", False),
        ("[4000/20000] val_loss: 2.0 val_bpb: 1.25", False),
        ("[rank0]: [pre-quant] val_loss: 2.0 val_bpb: 1.25", False),
        ("step 4000 | val_loss: 2.0 | val_bpb: 1.25", False),
    ],
)
def test_final_scores_are_told_from_earlier_ones(line, is_final):
    (run,) = parse_log(line, "a")
    (score,) = run.final_scores.values() if is_final else run.early_scores
    assert score.bpb.value == 1.25


@pytest.mark.parametrize(
    "line",
    [
        "final val_loss:nan val_bpb:nan",
        "final val_loss:2.0 val_bpb:1.2e5",
        "final val_loss:2,07 val_bpb:1,22",
        "Target BPB: 1.0",
    ],
)
def test_other_figures_are_no_score(line):
    assert parse_log(line, "a") == []


@pytest.mark.parametrize(
    ("lines", "model"),
    [
        (
            "Serialized model: 99000000 bytes\nSerialized model int6+zstd-22: 15000000 bytes (raw:7)",
            15_000_000,
        ),
        ("Artifact: 15,000,000 bytes (14.31 MB)", 15_000_000),
        ("artifact:15.92MB code:700\nbudget:15000700/16000000 FITS", 15_000_000),
        ("budget:15001000/16000000", 15_000_000),
        ("Code size: 700 bytes\nTotal submission size int8+zlib: 15000700 bytes", 15_000_000),
        ("Serialized model: 99000000 bytes\nTotal submission size: 99001000 bytes", None),
    ],
)
def test_sizes(lines, model):
    (run,) = parse_log(f"{lines}\nfinal val_loss:2.0 val_bpb:1.2", "a")
    assert run.model_bytes(shipped_code_bytes=1000) == model


@pytest.mark.parametrize(
    "piece",
    [
        "9",
        " ",
        "\n",
        "[",
        "val_loader ",
        "val_bpb:",
        "main()",
        "a=1 ",
        "step 1",
        "BPB ",
        "a+",
        "1/",
        "=",
        "1,",
    ],
)
def test_a_long_line_of_one_piece_is_read(piece):
    """A pattern that took quadratic time would meet the suite's time limit here."""
    for opening in "", "final val_loss:2.0 val_bpb:1.2 ":
        assert len(parse_log(opening + piece * (200_000 // len(piece)), "a")) <= 1


def mutate(content, chance):
    pieces = [
        b"0",
        b"9" * 400,
        b"-",
        b".",
        b"e999",
        b"null",
        b"[]",
        b"{}",
        b'"',
        b"\n",
        b"\xff",
        b"\x1b",
        b"NaN",
        b"",
    ]
    for _ in range(chance.randrange(1, 4)):
        digits = [index for index, byte in enumerate(content) if chr(byte).isdigit()]
        start = (
            chance.choice(digits) if digits and chance.random() < 0.7 else chance.randrange(len(content) + 1)
        )
        content = content[:start] + chance.choice(pieces) + content[start + chance.choice([0, 1, 3, 12]) :]
    return content


@pytest.mark.parametrize("name", ["train_seed2.log", "submission.json"])
def test_a_mutated_file_gives_a_sound_report_or_an_input_error(tmp_path, name):
    folder = write_record(
        tmp_path / "a", {"seed_results": {seed: {"val_bpb": bpb} for seed, bpb in SCORES.items()}}
    )
    original, chance, verdicts = (folder / name).read_bytes(), random.Random(0), set()
    for _ in range(250):
        (folder / name).write_bytes(mutate(original, chance))
        try:
            report = check_record(folder)
        except InputError:
            assert name == "submission.json"
            continue
        json.dumps(report.to_dict(), allow_nan=False)
        assert report.to_text().replace("\n", "").isprintable()
        if report.has("ok", "claims"):
            assert math.isclose(report.claimed_bpb, report.val_bpb, abs_tol=0.0015)
        verdicts.add(report.ok)
    assert verdicts == {True, False}


def test_any_json_value_in_any_field_gives_a_report(tmp_path):
    folder, chance = write_record(tmp_path / "a"), random.Random(0)
    keys = [
        "val_bpb",
        "val_loss",
        "val_bpb_std",
        "bytes_total",
        "bytes_code",
        "val_source_bytes",
        "track",
        "name",
    ]
    keys += ["seeds", "seed_results", "seed", "1"]

    def value(depth):
        plain = [None, True, 0, 1, -1, 1.2244, 1e-300, 1e300, 10**400, math.inf, "", "TBD", "\ud800", "٣"]
        if depth == 0 or chance.random() < 0.5:
            return chance.choice(plain)
        items = {chance.choice(keys): value(depth - 1) for _ in range(3)}
        return items if chance.random() < 0.5 else list(items.values())

    for _ in range(150):
        (folder / "submission.json").write_text(json.dumps({key: value(2) for key in keys}))
        report = check_record(folder)
        assert not report.verified or report.claimed_bpb == 1.2244


def test_settings_printed_again_before_an_evaluation_open_no_run():
    (run,) = parse_log(log_text(5, 1.2) + "val_tokens: 7\nseed: 5\nttt val_loss:2.0 val_bpb:1.1", "a")
    assert (run.last_score.bpb.value, run.train_seconds.value) == (1.1, 600.038)


def test_too_many_runs_are_refused(tmp_path):
    folder = write_record(tmp_path / "a")
    (folder / "many.log").write_text("".join(log_text(seed, 1.2) for seed in range(1001)))
    with pytest.raises(InputError, match="more than 1,000 runs"):
        check_record(folder)
