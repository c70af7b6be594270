import random

import pytest

import bese
from bese.corpus.reading import Corpus
from bese.corpus.selection import Request, choose_splits
from bese.corpus.workers import start_workers
from bese.tokenizer_training.settings import check_settings
from bese.tokenizer_training.text import TextCollector, TrainingText
from tests.support import prose, write_jsonl

SETTINGS = check_settings("bpe", "bytes", None, None, (), "exact")


def test_defaults():
    text = "".join(random.Random(0).choices("abcdefgh ", k=20_000))
    raw, folded = bese.train(text), bese.train(text, alphabet="bese")
    assert (raw.vocab_size, raw.split, folded.vocab_size, folded.split) == (1024, "gpt2", 288, "none")
    assert raw.encode("\0z") == [4, ord("z") + 4]


def test_every_form_of_a_corpus_gives_the_same_file(documents, tmp_path):
    file = write_jsonl(tmp_path / "corpus.jsonl", documents)
    forms = [
        documents,
        iter(documents),
        [text.encode() for text in documents],
        file,
        tmp_path,
        bese.Location(f"{tmp_path}/*"),
    ]
    assert len({bese.train(form, 300, val_docs=None).file_content for form in forms}) == 1


def test_validation_documents_are_never_seen(documents):
    held = bese.train(["zq" * 500, "zq" * 900, *documents], 300, val_docs=2)
    assert held.merges == bese.train(documents, 300).merges
    assert (held.provenance.held_out.documents, held.provenance.trained.documents) == (2, 40)


def test_it_stops_early_with_the_real_size():
    with pytest.warns(bese.BeseWarning, match="stopped early with 262 of 5,000"):
        assert bese.train("ab ab", 5000).vocab_size == 262


@pytest.mark.parametrize(
    ("corpus", "options", "message"),
    [
        ("", {}, "nothing to train on"),
        ([], {}, "nothing to train on"),
        (["ab"], {"val_docs": 1}, "all validation"),
        ("ab", {"vocab_size": 259}, "260 ids"),
        ("ab", {"vocab_size": 260, "special_tokens": ["x"]}, "261 ids"),
        ("ab", {"vocab_size": 10**9}, "2,097,151"),
        ("ab", {"cross_words_after": 6144}, "to 1,024.*--vocab-size"),
        ("ab", {"alphabet": "greek"}, "no alphabet"),
        ("ab", {"model": "chars", "alphabet": "bese"}, "only --model bpe"),
        ("ab", {"threads": 0}, "at least 1"),
        ("ab", {"special_tokens": "<x>"}, "list"),
        (__file__, {}, "names a file"),
        ([__file__], {}, "names a file"),
        (5, {}, "not int"),
        ([None], {}, "not NoneType"),
        ("\ud800", {}, "surrogate"),
    ],
)
def test_bad_input_is_refused(corpus, options, message):
    with pytest.raises(bese.InputError, match=message):
        bese.train(corpus, **options)


def sample(corpus, max_bytes, threads=2):
    with start_workers(threads) as workers:
        batches = (
            TrainingText(choose_splits(Corpus(corpus), Request(0)), SETTINGS, max_bytes, workers)
            .collect(TextCollector, 0)
            .batches
        )
    return sorted(text for batch in batches for text in batch.to_list())


def test_a_large_corpus_is_sampled_evenly_and_repeatably(caplog):
    documents = [f"{number:05} {text}" for number, text in enumerate(prose(4000, words=10))]
    with caplog.at_level("INFO"):
        chosen = sample(documents, 80_000)
    assert "sample of up to 80,000" in caplog.text
    assert 78_000 < sum(map(len, chosen)) <= 80_000
    assert 0.45 < sum(text < b"02000" for text in chosen) / len(chosen) < 0.55
    assert sample(iter(documents[::-1]), 80_000, threads=1) == chosen


def test_a_sample_that_is_read_twice_is_announced_once(documents, caplog):
    with caplog.at_level("INFO"):
        bese.train(documents, 280, cross_words_after=270, max_bytes=2000)
    assert caplog.text.count("even sample") == 1


@pytest.mark.parametrize(("after", "specials"), [(280, []), (279, ["<a>", "<b>"])])
def test_it_refuses_if_no_id_is_left_for_merges_across_words(documents, after, specials):
    with pytest.raises(bese.InputError, match="no merge would cross words"):
        bese.train(documents, 280, cross_words_after=after, special_tokens=specials)


@pytest.mark.parametrize("corpus", [["語" * 100_000], ["the same"] * 50_000])
def test_a_sample_of_one_long_or_one_repeated_text_still_fits(corpus):
    chosen = sample(corpus, 10_000)
    assert 5000 <= sum(len(text.decode().encode()) for text in chosen) <= 10_000


@pytest.mark.filterwarnings("ignore:stopped early")
@pytest.mark.parametrize("alphabet", ["bytes", "bese-lossless"])
@pytest.mark.parametrize("letters", ["e", " ", "ACGT"])
def test_a_huge_run_trains_saves_and_comes_back(alphabet, letters, tmp_path):
    text = "".join(random.Random(0).choices(letters, k=10**6)) + "x"
    bese.train(text, alphabet=alphabet).save(tmp_path / "run.json")
    tokenizer = bese.load(tmp_path / "run.json")
    assert tokenizer.decode(tokenizer.encode(text)) == text
