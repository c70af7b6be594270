import json
import math

import pytest

from bese.errors import InputError
from bese.formats.run import load_metrics, load_run_summary
from tests.gpt.toy import FROZEN

RUN = FROZEN / "int8"


def test_a_frozen_summary_is_read_and_written_unchanged():
    summary = load_run_summary(RUN)
    assert (summary.steps, summary.codec, summary.score.tokens) == (12, "int8+zlib", 300)
    for folder in RUN, FROZEN / "record":
        stored = json.loads((folder / "run.json").read_bytes()) | {"version": 3}
        assert stored.items() <= json.loads(load_run_summary(folder).to_json()).items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "format version 4"),
        ({"format": "other"}, "did not write it"),
        ({"score": {}}, '"val_loss" is missing'),
        ({"score": {"val_loss": math.nan, "val_bpb": 1.0, "tokens": 1, "bytes": 1}}, "not a finite number"),
        ({"settings": {"seed": 1, "eval_stride": 0}}, '"num_layers" is missing'),
        ({"steps": "12"}, '"steps" should be int'),
        ({"settings": {}}, '"seed" is missing'),
        ({"tokenizer_file": "../secret"}, "not a plain file name"),
    ],
)
def test_a_damaged_summary_is_refused(tmp_path, change, message):
    (tmp_path / "run.json").write_text(json.dumps(json.loads((RUN / "run.json").read_text()) | change))
    with pytest.raises(InputError, match=message):
        load_run_summary(tmp_path)


def test_a_folder_with_no_summary_is_not_a_finished_run(tmp_path):
    with pytest.raises(InputError, match="not a finished run"):
        load_run_summary(tmp_path)


def test_frozen_metrics_are_read():
    rows = load_metrics(RUN)
    assert [row["event"] for row in rows] == ["start", *["train"] * 12, "val", "final"]
    assert rows[-1]["val_bpb"] == load_run_summary(RUN).score.val_bpb


def test_only_the_last_line_of_the_metrics_may_be_half_written(tmp_path):
    half = (RUN / "metrics.jsonl").read_bytes() + b'{"event": "tr'
    (tmp_path / "metrics.jsonl").write_bytes(half)
    assert load_metrics(tmp_path) == load_metrics(RUN)
    (tmp_path / "metrics.jsonl").write_bytes(half + b"\n")
    with pytest.raises(InputError, match="line 17"):
        load_metrics(tmp_path)


def test_an_unknown_event_is_refused_and_not_left_off_the_curve(tmp_path):
    edited = (RUN / "metrics.jsonl").read_bytes().replace(b'"train"', b'"Train"', 1)
    (tmp_path / "metrics.jsonl").write_bytes(edited)
    with pytest.raises(InputError, match=r"line 3: .*'Train'"):
        load_metrics(tmp_path)
