"""Byte tables in the forms that entrants save them in."""

import io
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import bese
from bese.verifier.inputs import load_lut
from tests.fuzz.mutations import mutate
from tests.verifier.entry import codes, true_lengths, write_entry

COUNTS, SPACES, BOUNDARIES = THREE = [0, 0, 3, 1, 7], [0, 0, 1, 0, 1], [1, 1, 0, 0, 0]
NAMES = "base_bytes", "has_leading_space", "is_boundary_token"
TENSORS = (
    torch.tensor(COUNTS, dtype=torch.int16),
    torch.tensor(SPACES).bool(),
    torch.tensor(BOUNDARIES).bool(),
)


def saved(save, value, **options):
    stream = io.BytesIO()
    save(*((value, stream) if save is torch.save else (stream, value)), **options)
    return stream.getvalue()


PLAIN = {
    "npy": saved(np.save, np.uint8(COUNTS)),
    "npy of floats": saved(np.save, np.array(COUNTS, ">f2")),
    "npz": saved(np.savez, COUNTS),
    "pt": saved(torch.save, torch.tensor(COUNTS, dtype=torch.int32)),
    "pt of bf16": saved(torch.save, torch.tensor(COUNTS, dtype=torch.bfloat16, requires_grad=True)),
    "pt with a name": saved(torch.save, {"token_bytes": TENSORS[0], "vocab_size": 5}),
    "old pt": saved(torch.save, TENSORS[0], _use_new_zipfile_serialization=False),
}
WITH_SPACES = {
    "npy rows": saved(np.save, THREE),
    "npy columns": saved(np.save, np.transpose(THREE)),
    "npy records": saved(np.save, np.rec.fromarrays(THREE, names=NAMES)),
    "pt tuple": saved(torch.save, TENSORS),
    "pt dict": saved(torch.save, {f"{name}_lut": one for name, one in zip(NAMES, TENSORS, strict=True)}),
}


@pytest.mark.parametrize("form", PLAIN | WITH_SPACES)
def test_each_form_gives_its_table(tmp_path, form):
    (tmp_path / "table").write_bytes((PLAIN | WITH_SPACES)[form])
    arrays = [array.tolist() for array in vars(load_lut(tmp_path / "table")).values()]
    assert arrays == [COUNTS, SPACES if form in WITH_SPACES else [0] * 5, BOUNDARIES]


@pytest.mark.parametrize("save", [np.save, torch.save])
def test_verify_passes_a_true_table_and_fails_a_doubled_one(tokenizer, documents, tmp_path, save):
    entry, lut = write_entry(tmp_path / "entry", tokenizer, documents[:10]), tmp_path / "table"
    for factor, problems in (1, set()), (2, {"wrong_count"}):
        lut.write_bytes(saved(save, torch.tensor(factor * true_lengths(tokenizer))))
        report = bese.verify(entry, documents, lut=lut, val_docs=10)
        assert (codes(report), report.correction_factor) == (problems, factor)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_in_a_table_is_run(tmp_path):
    value = {"base_bytes": Touch(tmp_path / "ran")}
    for content in (
        saved(np.save, value),
        saved(np.savez, value),
        saved(torch.save, value),
        pickle.dumps(value),
    ):
        (tmp_path / "table").write_bytes(content)
        with pytest.raises(bese.InputError, match=r"pickle|could run its code"):
            load_lut(tmp_path / "table")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"1,2,3", "neither NumPy nor torch"),
        (saved(np.save, [1.5, 2]), "not whole"),
        (saved(np.save, [-1, 2]), "counts from 0"),
        (saved(np.save, [1e30, 2]), "counts from 0"),
        (saved(np.save, [True, False]), "holds bool"),
        (saved(np.save, np.ones((4, 4))), "shape"),
        (saved(np.save, THREE[::-1]), "only 0 and 1"),
        (saved(torch.save, dict(zip(NAMES[:2], TENSORS, strict=False))), "no is_boundary_token"),
        (saved(torch.save, torch.ones(1).expand(10**12)), "more entries"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_table_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(bese.InputError, match=cause):
        load_lut(tmp_path / "table")


def test_damage_gives_a_table_or_an_input_error(tmp_path):
    chance, refused = random.Random(0), 0
    for content in [*(PLAIN | WITH_SPACES).values()] * 10:
        (tmp_path / "table").write_bytes(mutate(chance, content))
        try:
            assert load_lut(tmp_path / "table").base_bytes.min() >= 0
        except bese.InputError:
            refused += 1
    assert refused > 50
