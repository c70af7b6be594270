import json
import math
import re
import resource
import shutil
import sys
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from bese.errors import InputError
from bese.formats.run import load_metrics
from bese.gpt import DivergedError, bigram_bpb, load_run
from tests.gpt.toy import TOKEN_BYTES, train_tiny, write_dataset
from tests.support import read_shard, write_shard

RECORD = {"preset": "record-small", "num_layers": 3, "eval_mode": "stream", "calibration_tokens": 256}


def log_of(result):
    return (result.folder / "train.log").read_text()


def interrupt_at(prefix):
    def echo(line):
        if line.startswith(prefix):
            raise KeyboardInterrupt

    return echo


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_gpt_learns_what_a_bigram_cannot(data, tmp_path, precision):
    settings = {"iterations": 150, "model_dim": 32, "train_batch_tokens": 128, "precision": precision}
    assert train_tiny(tmp_path, **data, **settings).val_bpb < bigram_bpb(**data)


def test_the_log_has_the_challenges_lines(finished):
    model, code = (
        (finished.folder / name).stat().st_size for name in ("final_model.int8.ptz", "train_gpt.py")
    )
    times = r"train_time:\d+ms step_avg:\d+\.\d\dms"
    for line in [
        r"optimizer:AdamW lr:0.02 role:embedding weights:640",
        r"planned_epochs:0\.05 .*\nprojected_size:\d+ of 16000000 .*\nstep:1/12 .*",
        rf"step:10/12 train_loss:\d\.\d{{4}} {times}",
        rf"step:12/12 val_loss:\d\.\d{{4}} val_bpb:\d\.\d{{4}} {times}",
        r"tokens_per_second:\d+ .*",
        f"Code size: {code} bytes",
        rf"Serialized model int8\+zlib: {model} bytes",
        rf"Total submission size int8\+zlib: {model + code} bytes",
        r"score_label: LOSSY .*\nfinal_int8_zlib_roundtrip val_loss:\S{6} val_bpb:\S{6} eval_time:\d+ms",
        rf"final_int8_zlib_roundtrip_exact val_loss:\d\.\d{{8}} val_bpb:{finished.val_bpb:.8f}",
    ]:
        assert re.search(f"^{line}$", log_of(finished), re.MULTILINE), line


def test_the_score_counts_every_token_and_comes_from_the_file(data, finished):
    tokens, score = read_shard(data["data_path"] / "fineweb_val_000000.bin"), finished.summary.score
    assert (score.tokens, score.bytes) == (300, TOKEN_BYTES[tokens[1:]].sum())
    assert score.val_bpb == pytest.approx(score.val_loss * 300 / math.log(2) / score.bytes)
    assert (
        load_run(finished.folder, device="cpu").score(tokens) == score != finished.summary.unquantized_score
    )


def test_the_last_line_names_the_codec_and_carries_the_sliding_score(data, tmp_path):
    result = train_tiny(tmp_path, **data, quant_bits=6, eval_stride=4)
    run, before = load_run(tmp_path, device="cpu"), result.summary.unquantized_score
    (sliding, _), (plain, _) = run.evaluate(), run.evaluate(stride=0)
    assert sliding.val_bpb == result.val_bpb != plain.val_bpb
    assert f"bpb_before:{before.val_bpb:.6f} bpb_after:{plain.val_bpb:.6f}" in log_of(result)
    assert log_of(result).splitlines()[-1] == (
        f"final_int6_lzma_roundtrip_exact val_loss:{sliding.val_loss:.8f} val_bpb:{sliding.val_bpb:.8f} "
        "eval_stride:4"
    )
    assert (tmp_path / "final_model.int6.ptz").read_bytes().startswith(b"\xfd7zXZ")


def test_warm_up_and_validation_leave_no_trace_but_the_seed_does(data, finished, tmp_path):
    assert train_tiny(tmp_path / "a", **data, warmup_steps=3, val_loss_every=5).val_bpb == finished.val_bpb
    assert train_tiny(tmp_path / "b", **data, seed=1).val_bpb != finished.val_bpb


@pytest.mark.parametrize("settings", [{"num_layers": 1}, {"tie_embeddings": False}, {"iterations": 0}])
def test_unusual_shapes_train_and_reload(data, tmp_path, settings):
    result = train_tiny(tmp_path, **data, **settings)
    assert load_run(tmp_path, device="cpu").evaluate()[0] == result.summary.score


def test_the_wall_clock_cap_stops_the_run_in_time(data, tmp_path, monkeypatch):
    ticks = count()
    monkeypatch.setattr(
        sys.modules["bese.gpt.train"], "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 10)
    )
    result = train_tiny(tmp_path, **data, iterations=1000, max_wallclock_seconds=10)
    assert 9 < result.summary.train_seconds <= 10
    assert re.search(
        rf"stopping_early: wallclock_cap train_time:\d+ms step:{result.summary.steps}/1000", log_of(result)
    )


@pytest.mark.parametrize("variant", [{}, {"precision": "bf16"}, RECORD | {"loop_start": 0.25}, RECORD])
def test_a_resumed_run_ends_with_the_same_weights(data, tmp_path, variant):
    settings = data | {"checkpoint_every": 4, "warmup_steps": 2} | variant
    whole = train_tiny(tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(tmp_path / "cut", interrupt_at("step:7/"), **settings)
    assert not (tmp_path / "cut/run.json").exists()
    resumed = train_tiny(tmp_path / "cut", **settings, resume=True)
    assert "resumed_from_step:4" in log_of(resumed)
    weights = [torch.load(run.folder / "checkpoint.pt")["trainer"]["model"] for run in (whole, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert resumed.summary.artifact_sha256 == whole.summary.artifact_sha256
    curves = [
        [(row["step"], row.get("train_loss")) for row in load_metrics(run.folder)] for run in (whole, resumed)
    ]
    assert curves[0] == curves[1]


def test_a_full_disk_keeps_the_last_checkpoint(data, finished, tmp_path):
    """A limit on the size of files makes the system's own write fail, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(line):
        if line == "checkpoint_step:4":
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    try:
        with pytest.raises(InputError, match=r"checkpoint\.pt: cannot write it: File too large.*RESUME=1"):
            train_tiny(tmp_path, fill_the_disk, **data, checkpoint_every=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob(".*"))
    resumed = train_tiny(tmp_path, **data, resume=True)
    assert "resumed_from_step:4" in log_of(resumed)
    assert resumed.val_bpb == finished.val_bpb


def test_resuming_refuses_other_settings_other_data_and_damage(data, tmp_path):
    folder = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train_tiny(folder, interrupt_at("step:7/"), **data, checkpoint_every=4)
    with pytest.raises(InputError, match="unfinished run"):
        train_tiny(folder, **data)
    with pytest.raises(InputError, match=r"MATRIX_LR=0\.02, not 0\.5"):
        train_tiny(folder, **data, resume=True, matrix_lr=0.5)
    with pytest.raises(InputError, match="DATA_FINGERPRINT"):
        train_tiny(folder, **write_dataset(tmp_path / "other", seed=9), resume=True)
    content = bytearray((folder / "checkpoint.pt").read_bytes())
    weights = torch.load(folder / "checkpoint.pt")["trainer"]["model"]["tok_emb.weight"]
    content[content.index(weights.numpy().tobytes())] ^= 1
    (folder / "checkpoint.pt").write_bytes(content)
    with pytest.raises(InputError, match="damaged checkpoint"):
        train_tiny(folder, **data, resume=True)


@pytest.mark.parametrize(
    ("rate", "loss"), [({"scalar_lr": 1e30}, "training"), ({"matrix_lr": 1e9}, "quantized model's")]
)
def test_a_non_finite_loss_stops_the_run(data, tmp_path, rate, loss):
    with pytest.raises(DivergedError, match=rf"{loss} loss is nan at step \d+,"):
        train_tiny(tmp_path, **data, **rate)
    assert not [*tmp_path.glob("run.json"), *tmp_path.glob("*.ptz")]


def test_a_folder_in_use_is_refused(data, finished, tmp_path):
    shutil.copytree(finished.folder, tmp_path / "run")
    with pytest.raises(InputError, match="finished run"):
        train_tiny(tmp_path / "run", **data)
    with pytest.raises(InputError, match="neither an empty folder nor a run"):
        train_tiny(tmp_path, **data, overwrite=True)
    train_tiny(tmp_path / "run", **data, overwrite=True, quant_bits=6)
    assert [path.name for path in tmp_path.glob("run/*.ptz")] == ["final_model.int6.ptz"]
    assert json.loads((tmp_path / "run/run.json").read_text())["codec"] == "int6+lzma"


def test_a_second_run_in_the_folder_is_refused_whatever_its_flags(data, finished, tmp_path):
    refusals = []

    def start_another(line):
        for flags in [{}, {"resume": True}, {"overwrite": True}] if line.startswith("step:2/") else []:
            with pytest.raises(InputError, match="is writing there") as refusal:
                train_tiny(tmp_path, **data, **flags)
            refusals.append(refusal)

    assert train_tiny(tmp_path, start_another, **data).val_bpb == finished.val_bpb
    assert len(refusals) == 3


def test_resuming_refuses_shards_that_changed_far_from_their_start(tmp_path):
    data = write_dataset(tmp_path / "shards")
    with pytest.raises(KeyboardInterrupt):
        train_tiny(tmp_path / "run", interrupt_at("step:7/"), **data, checkpoint_every=4)
    shard = tmp_path / "shards/fineweb_train_000001.bin"
    write_shard(shard, read_shard(shard)[::-1].copy())
    with pytest.raises(InputError, match="other shards"):
        train_tiny(tmp_path / "run", **data, resume=True)


def test_more_shards_than_open_files_train(tmp_path):
    data = write_dataset(tmp_path / "shards")
    for number in range(1200):
        write_shard(tmp_path / f"shards/fineweb_train_{number:06}.bin", [4 + number % 30])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        assert train_tiny(tmp_path / "run", **data, iterations=15).summary.steps == 15
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_layers_loop_from_their_share_of_the_run(data, tmp_path):
    early, late = (train_tiny(tmp_path / str(at), **data, **RECORD, loop_start=at) for at in (0.25, 0.5))
    assert "layer_loop_from_step:3\n" in log_of(early) and "layer_loop_from_step:6\n" in log_of(late)
    losses = [[row["train_loss"] for row in load_metrics(run.folder)[1:5]] for run in (early, late)]
    assert losses[0][:3] == losses[1][:3] and losses[0][3] != losses[1][3]


def test_a_wrong_vocabulary_is_refused_before_anything_is_written(data, tmp_path):
    with pytest.raises(InputError, match=r"VOCAB_SIZE=1024, but .* has 40 ids"):
        train_tiny(tmp_path / "run", **data, vocab_size=1024)
    assert not (tmp_path / "run").exists()


def test_the_challenges_own_files_are_enough(test_data, tmp_path):
    for split in "train", "val":
        (tmp_path / f"fineweb_{split}_000000.bin").symlink_to(test_data / "baseline/fineweb_val_000000.bin")
    tokenizer = test_data / "sentencepiece/fineweb_1024_bpe.model"
    result = train_tiny(tmp_path / "run", data_path=tmp_path, tokenizer_path=tokenizer, iterations=0)
    assert (result.summary.score.tokens, result.summary.score.bytes) == (130_091, 313_038)
    assert result.summary.score.val_loss == pytest.approx(math.log(1024), rel=0.01)
    assert "LOSSY" in result.label


def test_the_context_follows_its_schedule_with_no_compilation_on_the_clock(data, tmp_path, monkeypatch):
    graphs, compile_, at_start = [], torch.compile, []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def echo(line):
        if line.startswith(("settings:", "tokens_per_second")):
            at_start.append(len(graphs))

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, backend=backend, **options)
    )
    settings = {"seq_len_schedule": "8@0.25,20@1", "eval_seq_len": 32, "num_layers": 1}
    result = train_tiny(tmp_path, echo, **data, **settings, compile=1)
    assert at_start == [3, 3] and len(graphs) == 3
    assert "seq_len:20 from_step:3\n" in log_of(result)
    run, tokens = (
        load_run(tmp_path),
        torch.tensor(read_shard(data["data_path"] / "fineweb_val_000000.bin").tolist()),
    )
    windows = (tokens[None, start : start + 33] for start in range(0, 300, 32))
    nats = sum(run.model(window[:, :-1], window[:, 1:]) for window in windows)
    assert result.summary.score.val_loss == pytest.approx(float(nats) / 300, rel=1e-5)


def test_shards_with_only_a_sidecar_train_and_are_labelled_unverified(tmp_path, command):
    shards = write_dataset(tmp_path / "shards")["data_path"]
    write_shard(shards / "fineweb_val_bytes_000000.bin", [3] * 301)
    for settings, message in [
        ({}, "VOCAB_SIZE and BOS_ID"),
        ({"vocab_size": 30, "bos_id": 4}, "Set VOCAB_SIZE above"),
        ({"vocab_size": 40, "bos_id": 0}, "BOS_ID=0 is in no validation shard"),
    ]:
        with pytest.raises(InputError, match=message):
            train_tiny(tmp_path / "run", data_path=shards, **settings)
    result = train_tiny(tmp_path / "run", data_path=shards, vocab_size=40, bos_id=4)
    assert result.summary.score.bytes == 900 and result.label.startswith("unverified")
    run = load_run(result.folder)
    assert run.evaluate() == (result.summary.score, result.label)
    with pytest.raises(InputError, match="text_bytes"):
        run.score([4, 5, 6])
    assert "without a tokenizer file" in command("sample", result.folder)[2]
    assert train_tiny(tmp_path / "more", data_path=shards, init_from=result.folder).val_bpb < result.val_bpb
