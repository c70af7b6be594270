import bese
from tests.support import write_jsonl


def test_each_size_is_what_training_alone_gives(command, documents, tmp_path):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", documents)
    flags = "--transform", "case", "--cross-words-after", 300, "--val-docs", 2
    assert command("sweep", corpus, "--vocab-sizes", "280,320,340", *flags, "-o", tmp_path / "out")[0] == 0
    for size, after in (280, None), (320, 300), (340, 300):
        alone = bese.train(corpus, size, transform="case", cross_words_after=after, val_docs=2)
        assert (tmp_path / f"out/tokenizer_{size}.json").read_bytes() == alone.file_content
