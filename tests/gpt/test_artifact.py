import io
import json
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from bese.errors import InputError
from bese.gpt import load_artifact
from bese.gpt.quantize import StoredTensor, pack_artifact, unpack_artifact
from tests.gpt.toy import FROZEN

COMPRESSORS = ["zlib", "lzma", "ans"]


def stored(codes):
    return StoredTensor(codes.clamp(-127, 127).to(torch.int8), torch.full((len(codes), 1), 0.25).half())


def sample_tensors():
    """The values follow from whole numbers, so they are the same with every version of torch."""
    spread = (torch.arange(600) ** 2 % 255 - 127).view(20, 30)
    return {
        "wide": stored(spread),
        "gain": StoredTensor(torch.tensor([0.1, -3.0])),
        "zero": stored(torch.zeros(3, 5)),
        "scalar": StoredTensor(torch.tensor(2.5)),
        "empty": StoredTensor(torch.zeros(0, 4)),
        "narrow\n": stored((spread // 50).T),
        "small": StoredTensor(spread[:2].half()),
    }


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_every_tensor_comes_back_exactly(compressor):
    tensors = sample_tensors()
    torch.testing.assert_close(unpack_artifact(pack_artifact(tensors, compressor)), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_a_frozen_artifact_of_version_2_still_loads(compressor):
    expected = {name: tensor.weights() for name, tensor in sample_tensors().items()}
    torch.testing.assert_close(
        load_artifact(FROZEN / f"artifacts/{compressor}.ptz"), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("spread", [0.5, 2.7, 30])
@pytest.mark.parametrize("tails", [3, 100])
def test_the_whole_ans_file_is_within_one_percent_of_the_codes_entropy(spread, tails):
    random = np.random.default_rng(0)
    matrices = [random.standard_t(tails, (256, 512)) * spread * (1 + at) + at for at in range(3)]
    tensors = {str(at): stored(torch.from_numpy(matrix).round()) for at, matrix in enumerate(matrices)}
    counts = [np.unique(tensor.values.numpy(), return_counts=True)[1] for tensor in tensors.values()]
    entropy = sum(-(count * np.log2(count / count.sum())).sum() / 8 for count in counts)
    assert entropy < len(pack_artifact(tensors, "ans")) < 1.01 * entropy


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_damage_anywhere_is_refused(tmp_path, compressor):
    content, path = pack_artifact(sample_tensors(), compressor), tmp_path / "model"
    for at in [*range(20), *range(20, len(content), 37)]:
        for damaged in content[:at], content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(InputError, match="damaged model"):
                load_artifact(path)


@pytest.mark.parametrize(
    "entry",
    [["w", "ans", [1, 2**40]], ["w", "int8", [2**63 - 1]], [7, "float32", [1]], ["w", "ans", [-1, 4]]],
)
def test_an_impossible_index_is_refused(tmp_path, entry):
    head = {"format": "bese-artifact", "version": 2, "crc32": 0, "tensors": [entry]}
    (tmp_path / "model").write_bytes(zlib.compress(json.dumps(head).encode() + b"\n" + bytes(300)))
    with pytest.raises(InputError, match="its index is wrong"):
        load_artifact(tmp_path / "model")


def test_only_ans_needs_constriction(monkeypatch):
    monkeypatch.setitem(sys.modules, "constriction", None)
    assert load_artifact(FROZEN / "artifacts/lzma.ptz")
    with pytest.raises(InputError, match=r"^this needs constriction"):
        load_artifact(FROZEN / "artifacts/ans.ptz")


def test_loading_version_1_runs_no_code_from_the_file(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    payload = io.BytesIO()
    torch.save({"format": "bese-artifact", "version": 1, "tensors": Toucher()}, payload)
    (tmp_path / "model").write_bytes(zlib.compress(payload.getvalue()))
    with pytest.raises(InputError, match="more than tensors"):
        load_artifact(tmp_path / "model")
    assert not (tmp_path / "ran").exists()


def test_an_unknown_compressor_is_refused():
    with pytest.raises(InputError, match="'zstd' is no compressor"):
        pack_artifact(sample_tensors(), "zstd")
