import json

import pytest

import bese
from bese.reports.comparison import measure
from bpe_fast import Batch
from tests.support import prose, write_jsonl


def test_each_figure_by_hand():
    text = Batch.of([b"ab ab", "é!".encode()])
    row = measure("one merge", bese.train("ab", 261), text, model_dim=10)
    assert (row.tokens, row.bytes_per_token, row.tokens_per_word) == (6, 8 / 6, 2)
    assert (row.unknown_rate, row.fallback_rate, row.unused_ids) == (0, 1 / 7, 261 - 4 - 5)
    assert (row.lossless, row.embedding_parameters, row.documents_in_training) == (True, 2610, None)
    for lossy in bese.train("ab ", model="chars"), bese.train("ab", 38, "bese"):
        row = measure("lossy", lossy, text)
        assert (row.unknown_rate, row.fallback_rate, row.exact_documents) == (2 / 7, 0, 1)


def test_only_text_that_no_tokenizer_learned_is_measured(command, documents, tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", documents)
    for held_out in 10, 0:
        bese.train(corpus, 300, val_docs=held_out).save(tmp_path / f"{held_out}.json")
    _, out, err = command("compare", tmp_path / "10.json", "--corpus", corpus, "--json")
    [row] = json.loads(out)["tokenizers"]
    assert 0 < row["documents"] <= 10 and not row["documents_in_training"] and "warning" not in err
    status, _, err = command("compare", tmp_path / "10.json", tmp_path / "0.json", "--corpus", corpus)
    assert status == 2 and "would flatter it" in err
    status, out, err = command("compare", tmp_path / "10.json", "--corpus", corpus, "--val-docs", 40)
    assert (status, out.split()[-1]) == (0, "YES") and "at least 30 documents" in err


def test_a_text_file_that_training_cut_up_is_known_again(command, tmp_path):
    (book := tmp_path / "book.txt").write_text("\n\n".join(prose(100)), "utf-8")
    bese.train(book, 300).save(tmp_path / "bpe.json")
    [row] = json.loads(command("compare", tmp_path / "bpe.json", "--corpus", book, "--json")[1])["tokenizers"]
    assert row["bytes"] < book.stat().st_size / 8 and row["documents_in_training"] == 0


@pytest.mark.parametrize("model", ["bpe", "wordpiece", "sp-bpe"])
def test_a_sweep_gives_the_tokenizers_that_training_would(command, tmp_path, model):
    corpus = write_jsonl(tmp_path / "a.jsonl", prose(60))
    assert (
        command("sweep", corpus, "--vocab-sizes", "330,310", "--model", model, "-o", tmp_path / "out")[0] == 0
    )
    for size in 310, 330:
        expected = bese.train(corpus, size, model=model, val_docs=None).file_content
        assert (tmp_path / f"out/tokenizer_{size}.json").read_bytes() == expected
    small, large = json.loads((tmp_path / "out/sweep.json").read_text())["tokenizers"]
    assert small["bytes_per_token"] < large["bytes_per_token"] and large["documents_in_training"] == 0
    assert (tmp_path / "out/sweep.png").read_bytes().startswith(b"\x89PNG")
