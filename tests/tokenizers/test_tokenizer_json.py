import json
import pickle
import shutil
import sys

import pytest
import tokenizers

import bese
from bese.tokenizers.published.library import LibraryModel
from bpe_fast import Batch
from tests.support import read_jsonl, read_split, unpack
from tests.tokenizers.peers import BYTE_LEVEL, byte_level_file, library_ids, run_with_old_library, write_json

pytestmark = pytest.mark.filterwarnings("ignore:.*have no token")
EDGES = ["", "a  <mask> b<|endoftext|> [MASK]<extra_id_0>", "<|0.02|>x\x04y 1234", "e\u0301" + " " * 30 + "x"]
# Each model's BOS, EOS and number of ids, and whether the library runs it.
MODELS = {
    "gpt2": (50256, 50256, 50257, False),
    "roberta-base": (0, 2, 50265, False),
    "whisper-tiny": (50257, 50257, 51865, False),
    "SmolLM2-135M-Instruct": (1, 2, 49152, False),
    "pythia-70m": (0, 0, 50277, False),
    "bert-base-uncased": (101, 102, 30522, True),
    "t5-small": (32100, 1, 32101, True),
}


def load_record(tmp_path, record):
    return bese.load(write_json(tmp_path / "tokenizer.json", record))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_folder_gives_the_librarys_ids_and_an_export_that_verifies(
    models, name, real_texts, tmp_path
):
    ours, file, texts = bese.load(models / name), models / name / "tokenizer.json", real_texts + EDGES
    assert (ours.bos_id, ours.eos_id, ours.vocab_size, isinstance(ours.model, LibraryModel)) == MODELS[name]
    assert unpack(*ours.encode_batch(EDGES, special_text="token")) == library_ids(file, EDGES, "token")
    bese.export(texts, ours, tmp_path)
    expected = library_ids(tmp_path / "tokenizer.json", texts)
    assert read_split(tmp_path, "train") == [token for ids in expected for token in (ours.bos_id, *ids)]
    report = bese.verify(tmp_path, texts)
    assert report.ok, report
    assert report.lossless == (name in ("gpt2", "roberta-base", "whisper-tiny"))


def test_both_engines_give_the_ids_of_tokenizers_0_23(models, real_texts):
    script = """
import bese
from bpe_fast import Batch
from tests.support import read_jsonl
files, texts = given
same = []
for file in files:
    library, ours = tokenizers.Tokenizer.from_file(file), bese.load(file)
    for policy in "text", "token":
        library.encode_special_tokens = policy == "text"
        ids = [token for row in library.encode_batch(texts, add_special_tokens=False) for token in row.ids]
        same.append(ours.encode_batch(texts, special_text=policy)[0].tolist() == ids)
    ids = ours.encode("the cat's hats, again")
    same.append(ours.decode(ids) == library.decode(ids))
print(json.dumps(same))
"""
    files = [
        str(models / name / "tokenizer.json")
        for name in ("pythia-70m", "SmolLM2-135M-Instruct", "t5-small", "bert-base-uncased")
    ]
    assert run_with_old_library(script, [files, real_texts[::5] + EDGES]) == [True] * 12


@pytest.mark.parametrize("name", ["roberta-base", "SmolLM2-135M-Instruct"])
def test_a_file_that_tokenizers_1_0_saved_runs_in_our_kernels(models, name, tmp_path):
    tokenizers.Tokenizer.from_file(str(models / name / "tokenizer.json")).save(
        str(file := tmp_path / "saved.json")
    )
    ours = bese.load(file)
    assert json.loads(file.read_bytes())["version"] == "2.0"
    assert (ours.bos_id, isinstance(ours.model, LibraryModel)) == (0, False)
    assert unpack(*ours.encode_batch(EDGES, special_text="token")) == library_ids(file, EDGES, "token")


@pytest.mark.parametrize("name", ["gpt2", "roberta-base"])
def test_vocab_and_merges_alone(models, name, real_texts, tmp_path):
    shutil.copy(models / name / "vocab.json", tmp_path)
    with pytest.raises(bese.InputError, match=r"needs its merges\.txt"):
        bese.load(tmp_path)
    (tmp_path / "merges.txt").write_text(
        (models / name / "merges.txt").read_text() + "\n", "utf-8-sig", newline="\r\n"
    )
    ours, texts = bese.load(tmp_path / "vocab.json"), real_texts[::5] + EDGES
    assert (ours.bos_id, ours.eos_id, ours.vocab_size) == MODELS[name][:3]
    assert bese.load(tmp_path / "merges.txt").file_content == ours.file_content
    assert unpack(*ours.encode_batch(texts, special_text="token")) == library_ids(
        models / name / "tokenizer.json", texts, "token"
    )


def test_a_vocab_json_is_refused_if_the_tokenizer_json_beside_it_has_another_split(models, recwarn):
    bese.load(models / "gpt2/vocab.json")
    assert not recwarn
    with pytest.raises(bese.InputError, match="Give the folder"):
        bese.load(models / "SmolLM2-135M-Instruct/vocab.json")


def test_a_dropped_byte_is_warned_of(models):
    with pytest.warns(bese.BeseWarning, match="2 bytes, such as 0x04, have no token"):
        ours = bese.load(models / "SmolLM2-135M-Instruct")
        assert ours.decode(ours.encode("a\x04b\x04")) == "ab"


def test_a_folders_settings_apply_and_survive_saving_and_pickling(tmp_path):
    write_json(tmp_path / "tokenizer.json", byte_level_file(added=[{"content": "<s>", "special": True}]))
    settings = {"add_prefix_space": True, "bos_token": {"content": "<go>"}, "eos_token": "<s>"}
    write_json(
        tmp_path / "tokenizer_config.json",
        settings | {"added_tokens_decoder": {"257": {"content": "<tool>"}}},
    )
    bese.load(tmp_path).save(saved := tmp_path / "saved.json")
    for ours in bese.load(tmp_path), bese.load(saved), pickle.loads(pickle.dumps(bese.load(tmp_path))):
        assert (ours.bos_id, ours.eos_id, ours.encode("a<tool>")) == (258, 256, [32, 97, 257])
    assert library_ids(saved, ["a<tool>"]) == [[32, 97, 257]]
    assert bese.load(tmp_path / "tokenizer.json").bos_id == 256


def test_a_folder_with_no_tokenizer(tmp_path):
    with pytest.raises(bese.InputError, match=r"holds none of tokenizer\.json"):
        bese.load(tmp_path)


def test_truncation_and_padding_are_never_applied(tmp_path):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "Ā",
    }
    for normalizer in None, {"type": "Lowercase"}:
        record = byte_level_file(truncation=truncation, padding=padding, normalizer=normalizer)
        assert load_record(tmp_path, record).encode("abcd") == [97, 98, 99, 100]


def cut_first(step):
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [step, BYTE_LEVEL]}}


@pytest.mark.parametrize(
    ("fields", "feature", "lossless"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "normalizer Lowercase", False),
        (cut_first({"type": "Digits", "individual_digits": False}), "pre-tokenizer Digits, ByteLevel", True),
        (
            cut_first({"type": "Split", "pattern": {"String": "b"}, "behavior": "Removed", "invert": False}),
            "Split",
            False,
        ),
        ({"lacking": "c", "model": {"unk_token": "?"}}, "unk_token", False),
        ({"merges": [("a", "b"), ("b", "c"), ("a", "bc")], "model": {"ignore_merges": True}}, "merges", True),
    ],
)
def test_any_other_feature_goes_to_the_library_or_is_refused_by_name(
    tmp_path, caplog, monkeypatch, fields, feature, lossless
):
    with caplog.at_level("INFO"):
        ours = load_record(tmp_path, byte_level_file(**fields))
    assert feature in caplog.text and "slower" in caplog.text
    assert [ours.encode("abc ABC 123")] == library_ids(tmp_path / "tokenizer.json", ["abc ABC 123"])
    assert ours.lossless == lossless == (ours.decode(ours.encode("abc ABC 123")) == "abc ABC 123")
    with pytest.raises(bese.InputError, match="not UTF-8 at byte 1"):
        ours.encode(b"a\xff")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(bese.InputError, match=rf"{feature}.*pip install 'bese\[tokenizers\]'"):
        bese.load(tmp_path / "tokenizer.json")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda record: record["model"].update(dropout=0.1), "dropout"),
        (lambda record: record["model"].update(ignore_merges="no"), '"ignore_merges" should be bool'),
        (
            lambda record: record.update(pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": 128}),
            "should be bool",
        ),
        (lambda record: record.update(added_tokens=[{"content": "<m>", "lstrip": 1}]), "should be bool"),
        (lambda record: record.update(later_field=1), "cannot read it.*later_field"),
        (lambda record: record["model"].update(merges=[["a", "zz"]]), "'zz', which is not in the vocabulary"),
        (lambda record: record["model"]["vocab"].update(ab=5), "share the id 5"),
        (lambda record: record["model"].update(role_to_token={"bos_token": "<no>"}), "bos_token '<no>'"),
    ],
)
def test_what_no_engine_can_run_is_refused(tmp_path, edit, cause):
    edit(record := byte_level_file())
    with pytest.raises(bese.InputError, match=cause):
        load_record(tmp_path, record)


def test_a_model_with_byte_fallback_counts_its_spaces_as_sentencepiece_does(tmp_path):
    names = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [space | {"pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]
    record = byte_level_file(
        added=[{"content": "<s>", "id": 1, "special": True}],
        model={
            "vocab": {name: token for token, name in enumerate(names)},
            "byte_fallback": True,
            "unk_token": "<unk>",
        },
        normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        pre_tokenizer=None,
        decoder={
            "type": "Sequence",
            "decoders": [*steps, {"type": "Strip", "content": " ", "start": 1, "stop": 0}],
        },
    )
    record["model"]["merges"], texts = [["▁", "a"]], ["a é  a", " a", "語\n"]
    bese.export(texts, load_record(tmp_path, record), tmp_path / "shards")
    report = bese.verify(tmp_path / "shards", texts)
    assert report.ok and report.splits["train"].counted_bytes == len("".join(texts).encode())


def test_a_document_that_the_model_would_cut_with_bos_is_refused(tmp_path):
    merges, whole = [("<", "s"), ("<s", ">")], BYTE_LEVEL | {"use_regex": False}
    ours = load_record(
        tmp_path, byte_level_file(merges, [{"content": "<s>", "special": True}], pre_tokenizer=whole)
    )
    assert ours.encode("<s>") == [ours.bos_id]
    with pytest.raises(bese.InputError, match="makes its BOS"):
        bese.export(["a<s>b"], ours, tmp_path / "shards")


@pytest.mark.parametrize("name", ["no-decoder-bytes", "word-suffix-space"])
def test_marks_for_spaces_are_not_counted_as_text(test_data, name):
    ours, texts = bese.load(test_data / "faults" / name), read_jsonl(test_data / "faults" / name / "c.jsonl")
    ids, _ = ours.encode_documents(Batch.of([text.encode() for text in texts]))
    assert ours.byte_table().target_bytes(ids[:-1], ids[1:]).sum() == sum(map(len, texts))
    assert [ours.decode(ours.encode(text)) for text in texts] == texts
