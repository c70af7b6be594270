import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import bese
from bese.compression import coding
from bese.compression.coding import compress, decompress, encode_exactly
from bese.compression.container import OVERHEAD_BYTES, join_file, split_file
from bese.gpt import GPT, load_run
from tests.gpt.toy import ROOT, launch, train_tiny
from tests.support import prose

TEXT = "".join(prose(60, seed=9)).encode()[:1500]
FROZEN = ROOT / "tests/fixtures/compressed"
CORPUS = (ROOT / "tests/fixtures/corpus.jsonl").read_bytes()
EXAMPLE = ROOT / "examples/convolution_model.py"
RECORD = {
    "preset": "record-small",
    "num_layers": 3,
    "rope_dims": 4,
    "ema_decay": 0,
    "calibration_tokens": 256,
}


def train_run(folder, tokenizer, **settings):
    bese.export(prose(100), tokenizer, folder / "shards", val_docs=1)
    result = train_tiny(folder / "run", data_path=folder / "shards", **({"iterations": 20} | settings))
    return load_run(result.folder, device="cpu", run_code=True)


@pytest.fixture(scope="module")
def run(tokenizer, tmp_path_factory):
    """A run with every technique of the record."""
    trained = train_run(tmp_path_factory.mktemp("compress"), tokenizer, **RECORD, ttt_chunk=8)
    return replace(trained, config=replace(trained.config, eval_mode="stream"))


def scored_bytes(run, text, **how):
    return run.score(encode_exactly(run, text), text_bytes=len(text), **how).val_bpb * len(text) / 8


def check_proof(run, text, **how):
    """The coder's last word or two are the only slack beyond 1%."""
    content = compress(run, text, **how)
    assert len(content) - OVERHEAD_BYTES - 4 == pytest.approx(scored_bytes(run, text, **how), rel=0.01, abs=4)
    assert decompress(run, content, "file") == text
    return content


@pytest.mark.parametrize(("mode", "stride"), [("stream", 0), ("documents", 5), ("ttt", None)])
def test_the_size_is_the_evaluators_score(run, mode, stride):
    check_proof(run, TEXT[:500], mode=mode, stride=stride)


@pytest.mark.parametrize("targets", [1, 16, 17, 35])
@pytest.mark.parametrize(
    ("mode", "segments", "stride"), [("stream", 1, 5), ("stream", 3, 0), ("stream", 2, 5), ("ttt", 1, 0)]
)
def test_every_target_is_coded_once_with_the_evaluators_logits(run, targets, mode, segments, stride):
    # Each id tells its own position.
    tokens, losses = np.arange(10, 11 + targets), {}

    def record(logits, ids):
        for row, token in zip(torch.from_numpy(logits).log_softmax(1), ids, strict=True):
            assert token not in losses
            losses[token] = -float(row[token])

    coding.code_tokens(
        run.model, replace(run.config, eval_mode=mode, eval_stride=stride), tokens, segments, record, ""
    )
    assert sorted(losses) == tokens[1:].tolist()
    if segments == 1 or not stride:  # Only the tokens that open a segment differ: they have no context.
        for token in [
            token for token, loss in losses.items() if loss == pytest.approx(np.log(320), rel=1e-9)
        ]:
            assert (token - 10) % 16 == 0
            losses[token] = float(
                run.model.losses(*torch.arange(token - 16, token + 1).unfold(0, 16, 1)[:, None])[0, -1]
            )
        expected = run.score(tokens, mode=mode, stride=stride, text_bytes=1).val_loss * targets
        assert sum(losses.values()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("stride", [0, 8])
def test_a_text_in_several_segments_comes_back(run, monkeypatch, stride):
    monkeypatch.setattr(coding, "OPENING_SHARE", 0.01)
    assert split_file(check_proof(run, TEXT, stride=stride), "file")[0].segments > 1


def test_a_predictable_text_gets_fewer_segments(run):
    usual = encode_exactly(run, 10 * TEXT)
    surprising = np.random.default_rng(0).integers(320, size=len(usual))
    assert (
        1
        < coding.choose_segments(run, run.config, usual)
        < coding.choose_segments(run, run.config, surprising)
    )


@pytest.mark.parametrize("mode", ["stream", "ttt"])
@pytest.mark.parametrize("text", [b"", b"a", bytes(range(0, 256, 5))])
def test_any_bytes_come_back(run, text, mode):
    assert decompress(run, compress(run, text, mode=mode), "file") == text


def test_a_model_that_sees_the_future_does_not_compress_so_well(run, monkeypatch):
    honest = GPT.predict

    def peeking(model, ids, last=0, cache=None):
        hint = 10 * torch.nn.functional.one_hot(ids.roll(-1, 1), 320)
        return honest(model, ids, last, cache) + hint[:, -last:]

    monkeypatch.setattr(GPT, "predict", peeking)
    assert scored_bytes(run, TEXT[:300]) < 0.5 * (len(compress(run, TEXT[:300])) - OVERHEAD_BYTES)


def test_a_process_with_other_arithmetic_restores_the_file(run, command, tmp_path):
    (tmp_path / "text").write_bytes(TEXT[:400])
    status, out, _ = command(
        "compress", run.folder, tmp_path / "text", "-o", tmp_path / "packed", "--mode", "ttt"
    )
    assert status == 0 and "by the evaluator" in out and "mode: ttt" in out
    arguments = "-m", "bese", "decompress", run.folder, tmp_path / "packed", "-o", tmp_path / "back"
    assert launch(*arguments, aten_cpu_capability="default", mkl_cbwr="COMPATIBLE").returncode == 0
    assert (tmp_path / "back").read_bytes() == TEXT[:400]


def test_no_output_replaces_a_file_of_the_run(run, command, tmp_path):
    (tmp_path / "text").write_bytes(b"text")
    for name in "compress", "decompress":
        status, _, err = command(name, run.folder, tmp_path / "text", "-o", run.tokenizer_path)
        assert status == 2 and "also an input" in err


def test_a_users_own_model_needs_the_flag_and_is_the_one_that_is_asked(tokenizer, command, tmp_path):
    own = train_run(
        tmp_path,
        tokenizer,
        model_file=EXAMPLE,
        eval_mode="ttt",
        ttt_rank=4,
        quantizer="gptq",
        calibration_tokens=64,
    )
    (tmp_path / "packed").write_bytes(check_proof(own, TEXT[:300], mode="ttt"))
    arguments = "decompress", own.folder, tmp_path / "packed", "-o", tmp_path / "back"
    status, _, err = command(*arguments)
    assert status == 2 and "--run-code" in err
    assert command(*arguments, "--run-code")[0] == 0
    assert (tmp_path / "back").read_bytes() == TEXT[:300]


def test_a_file_that_may_not_open_elsewhere_comes_with_a_warning(run, monkeypatch):
    with pytest.warns(bese.BeseWarning, match="rounding errors grow"):
        compress(replace(run, config=replace(run.config, ttt_lr=0.3, ttt_chunk=1)), TEXT[:150], mode="ttt")
    honest = GPT.predict
    monkeypatch.setattr(GPT, "predict", lambda *arguments: honest(*arguments).float())
    with pytest.warns(bese.BeseWarning, match="partly in float32"):
        content = compress(run, TEXT[:50])
    assert decompress(run, content, "file") == TEXT[:50]
    assert torch.get_default_dtype() == torch.float32


def test_damage_anywhere_is_refused(run):
    content = compress(run, TEXT[:50])
    for at in range(len(content)):
        for damaged in content[:at], content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]:
            with pytest.raises(bese.InputError, match=r"damaged|did not write"):
                decompress(run, damaged, "file")


@pytest.mark.parametrize(
    "change", [{"version": 3}, {"mode": 3}, {"segments": 0}, {"stride": 99}, {"tokens": 2**60}]
)
def test_an_impossible_header_is_refused(run, change):
    header, words = split_file(compress(run, b"text"), "file")
    with pytest.raises(bese.InputError, match=r"Upgrade|damaged|stride"):
        decompress(run, join_file(header._replace(**change), words), "file")


def test_the_wrong_model_is_refused(run, monkeypatch):
    content = compress(run, TEXT[:100], mode="ttt")
    for other in load_run(FROZEN / "run"), replace(run, config=replace(run.config, ttt_rank=3)):
        with pytest.raises(bese.InputError, match="another model"):
            decompress(other, content, "file")
    with pytest.raises(bese.InputError, match="another model"):
        decompress(run, (FROZEN / "corpus.besz").read_bytes(), "file")
    monkeypatch.setattr(run.model.tok_emb.weight, "data", run.model.tok_emb.weight * 1.01)
    with pytest.raises(bese.InputError, match="does not decode"):
        decompress(run, content, "file")


@pytest.mark.parametrize("transform", ["case", "caseops"])
def test_a_case_transform_comes_back_and_its_markers_count_no_bytes(transform, command, tmp_path):
    cased = train_run(tmp_path, bese.train(prose(40, seed=1), 300, transform=transform), iterations=2)
    text = "The NATO plan: McDonald \ue001 İß.\n".encode()
    (tmp_path / "text").write_bytes(text)
    _, out, _ = command("compress", cased.folder, tmp_path / "text", "-o", tmp_path / "packed")
    assert decompress(cased, (tmp_path / "packed").read_bytes(), "file") == text
    ids = encode_exactly(cased, text)
    bits = cased.score(ids, text_bytes=1).val_loss * (len(ids) - 1) / np.log(2)
    assert f"{bits / len(text):.4f} by the evaluator" in out


def test_a_lossy_tokenizer_takes_only_text_that_comes_back(tmp_path):
    lossy = train_run(tmp_path, bese.train("text", 38, "bese"), iterations=0)
    assert decompress(lossy, compress(lossy, b"some text"), "file") == b"some text"
    with pytest.raises(bese.InputError, match="is lossy on this file: at byte 5, b'Text' would come back"):
        compress(lossy, b"some Text")


@pytest.mark.parametrize("name", ["version1_stride5", "version2_lanes", "version2_ttt"])
def test_a_frozen_file_still_opens(name):
    assert decompress(load_run(FROZEN / "run"), (FROZEN / f"{name}.besz").read_bytes(), name) == CORPUS[:300]


def test_a_file_of_version_1_opens_though_its_runs_script_was_edited(command, tmp_path):
    shutil.copytree(FROZEN / "run", tmp_path / "run")
    (tmp_path / "run/train_gpt.py").write_text("class GPT: pass")
    arguments = tmp_path / "run", FROZEN / "version1_stride5.besz", "-o", tmp_path / "back"
    assert command("compress", *arguments)[0] == 2
    assert command("decompress", *arguments)[0] == 0
    assert (tmp_path / "back").read_bytes() == CORPUS[:300]


def test_other_content_is_replaced_only_when_asked(run, command, tmp_path):
    for name, content in ("text", b"text"), ("other", b"other"), ("packed", b"mine"), ("back", b"mine"):
        (tmp_path / name).write_bytes(content)
    for verb, source, target in ("compress", "text", "packed"), ("decompress", "packed", "back"):
        arguments = verb, run.folder, tmp_path / source, "-o", tmp_path / target
        status, _, error = command(*arguments)
        assert status == 2 and "--overwrite" in error and (tmp_path / target).read_bytes() == b"mine"
        assert command(*arguments, "--overwrite")[0] == command(*arguments)[0] == 0
    assert command("compress", run.folder, tmp_path / "other", "-o", tmp_path / "packed")[0] == 2
    assert (
        decompress(run, (tmp_path / "packed").read_bytes(), "") == (tmp_path / "back").read_bytes() == b"text"
    )
