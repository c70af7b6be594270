import itertools

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

import bese
from bpe_fast import Batch
from bpe_fast.batch import Scratch
from bpe_fast.split import SPLITS, split_batch
from tests.support import corpora, prose, write_jsonl

PATTERNS = [r"\p{L}+|\d\d?", r"(a)\1|(\s)", r"(?=\d)", r"(?r)..", r"x*", r"a\Ka", r"^.|.$"]


@given(corpora, st.sampled_from(PATTERNS))
def test_a_text_is_cut_at_both_ends_of_each_match(texts, pattern):
    expected = []
    for text in (text.decode(errors="surrogateescape") for text in texts):
        cuts = sorted(
            {0, len(text), *(end for match in regex.finditer(pattern, text) for end in match.span())}
        )
        expected += [
            text[start:stop].encode(errors="surrogateescape") for start, stop in itertools.pairwise(cuts)
        ]
    assert split_batch(Batch.of(texts), f"regex:{pattern}", Scratch()).to_list() == expected


def test_gpt2s_pattern_trains_and_exports_as_its_kernel_does(tokenizer, documents, command, tmp_path):
    corpus, split = write_jsonl(tmp_path / "c.jsonl", prose(40, seed=1)), f"regex:{SPLITS['gpt2'].pattern}"
    options = "--vocab-size", 320, "--val-docs", 0, "-o", tmp_path / "t.json"
    assert command("train", corpus, "--split", split, *options)[0] == 0
    ours = bese.load(tmp_path / "t.json")
    assert ours.merges == tokenizer.merges and ours.encode(documents[0]) == tokenizer.encode(documents[0])
    bese.export(documents, ours, tmp_path / "shards", val_docs=3)
    assert bese.verify(tmp_path / "shards", documents).lossless


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("", "empty"),
        ("(a", "missing"),
        ("((a{999}){999}){999}", "repeats multiply"),
        ("(a|aa)+$", "runs away"),
    ],
)
def test_a_bad_pattern_is_refused(pattern, cause):
    with pytest.raises(bese.InputError, match=cause):
        bese.train("a" * 80 + "!", 270, split=f"regex:{pattern}")
