import json
import pickle
import re

import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

import bese
from bese.tokenizers.conversion import convert
from bese.tokenizers.transforms.caseops import TRANSFORM
from bpe_fast.batch import Batch, Scratch
from tests.support import FRAGMENTS, prose, read_jsonl, unpack

T, A, N, E = (marker.encode() for marker in "\ue001\ue002\ue003\ue004")
PARTS = [
    *FRAGMENTS,
    T,
    A,
    N,
    E,
    b"\xee",
    b"\xee\x80",
    "\ue005".encode(),
    b"AB",
    b"The",
    b"x" * 63,
    b"Q" * 300,
]
texts = st.lists(st.sampled_from(PARTS), max_size=30).map(b"".join)


def mark_capitals(text):
    """The transform, as plainly as it can be written."""

    def lower(match):
        if len(match[0]) > 1 and match[0].isupper():
            return A + match[0].lower()
        return re.sub(rb"[A-Z]", lambda letter: (N if letter.start() else T) + letter[0].lower(), match[0])

    return re.sub(rb"[A-Za-z]+", lower, re.sub(b"|".join([T, A, N, E]), lambda marker: E + marker[0], text))


@pytest.fixture(scope="module")
def model_file(test_data):
    return test_data / "sentencepiece/fineweb_8192_caseops.model"


@given(st.lists(texts, max_size=5))
def test_any_bytes_match_the_reference_and_come_back(given):
    marked = TRANSFORM.apply(Batch.of(given), Scratch())
    assert marked.to_list() == list(map(mark_capitals, given))
    assert TRANSFORM.invert(marked).to_list() == given


def test_the_records_own_vectors(model_file):
    rows = list(map(json.loads, model_file.with_name("caseops_vectors.jsonl").read_bytes().splitlines()))
    tokenizer, batch = bese.load(model_file), Batch.of([row["text"].encode() for row in rows])
    assert TRANSFORM.apply(batch, Scratch()).to_list() == [row["transformed"].encode() for row in rows]
    ids, offsets, lengths = tokenizer.encode_with_source_lengths(batch)
    assert unpack(ids, offsets) == [[1, *row["ids"]] for row in rows]
    assert unpack(lengths, offsets) == [[0, *row["bytes"]] for row in rows]


def test_the_records_totals_on_fineweb(model_file, fineweb):
    tokenizer, batch = bese.load(model_file), Batch.of([text.encode() for text in read_jsonl(fineweb)])
    ids, offsets, lengths = tokenizer.encode_with_source_lengths(batch)
    assert (len(ids), lengths.sum()) == (490_163, 1_489_515)
    assert unpack(ids, offsets) == unpack(*tokenizer.encode_documents(batch))
    assert tokenizer.decode_documents(ids, offsets).to_list() == tokenizer.normalize(batch).to_list()


def test_the_markers_turn_it_on_with_a_notice_and_a_flag_turns_it_off(model_file, command, tmp_path):
    status, out, err = command("encode", model_file, "The Otter")
    assert (status, out, "--transform none" in err) == (0, "4 320 8133 4 330 353\n", True)
    assert command("decode", model_file, *out.split())[1] == "The Otter"
    plain = sentencepiece.SentencePieceProcessor(str(model_file)).encode("The Otter")
    assert command("encode", model_file, "The Otter", "--transform", "none")[1:] == (
        f"{' '.join(map(str, plain))}\n",
        "",
    )
    off = bese.load(model_file, transform="none")
    off.save(tmp_path / f"copy{off.file_suffix}")
    for copy in pickle.loads(pickle.dumps(off)), bese.load(next(tmp_path.iterdir())):
        assert copy.encode("The Otter") == plain


def test_a_model_without_the_markers_is_refused(model_file):
    with pytest.raises(bese.InputError, match="does not reserve the markers"):
        bese.load(model_file.with_name("fineweb_8192_bpe.model"), transform="caseops")


def test_no_byte_table_is_written_for_it(model_file):
    with pytest.raises(bese.InputError, match="sidecar"):
        convert(bese.load(model_file), "lut", "theirs")


def test_the_challenges_recipe_reserves_the_records_ids(tmp_path):
    ours = bese.train(prose(40), 330, model="sp-bpe", recipe="challenge", transform="caseops")
    (tmp_path / "ours.model").write_bytes(convert(ours, "sentencepiece", "ours"))
    assert [piece.encode() for piece in ours.vocab[4:8]] == [T, A, N, E]
    assert bese.load(tmp_path / "ours.model").encode("The Union") == ours.encode("The Union")


@pytest.fixture(scope="module", params=[{}, {"alphabet": "bese-lossless"}, {"model": "sp-bpe"}])
def lossless(request):
    return bese.train(prose(40), 330, transform="caseops", **request.param)


@settings(max_examples=30)
@given(given=st.lists(texts, min_size=1, max_size=4))
def test_behind_a_lossless_model_every_byte_is_kept_and_counted(lossless, given):
    ids, offsets, lengths = lossless.encode_with_source_lengths(Batch.of(given))
    assert lossless.decode_documents(ids, offsets).to_list() == given
    assert np.add.reduceat(lengths, offsets[:-1]).tolist() == list(map(len, given))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_sidecar_covers_exactly_the_validation_documents_of_many_chunks(model_file, tmp_path, threads):
    documents = [f"The {'BBC ' * number}nation" for number in range(1500)]  # These make 4.5 MB.
    bese.export(documents, model_file, tmp_path, 1100, threads, leaks="keep")
    ids, counts = (
        np.fromfile(tmp_path / f"fineweb_{name}_000000.bin", "<u2", offset=1024)
        for name in ("val", "val_bytes")
    )
    assert len(counts) == len(ids)
    sums = np.add.reduceat(counts, np.flatnonzero(ids == 1), dtype=np.int64)
    assert sums.tolist() == list(map(len, documents[:1100]))
