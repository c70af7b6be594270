"""Small random tokenizer.json files, which combine all that our stages express, against the library."""

import random

import pytest

import bese
from bese.tokenizers.published.library import LibraryModel
from bpe_fast import Batch
from bpe_fast.split import SPLITS
from tests.support import unpack
from tests.tokenizers.peers import BYTE_LEVEL, NO_FLAGS, byte_level_file, library_ids, write_json

pytestmark = pytest.mark.filterwarnings("ignore:.*have no token")
CHARACTERS = ["a", "a", "b", "B", " ", " ", "\n", "<", "_", "1", "é", "e\u0301", "\u3000", "x"]


def random_merges(rng):
    tokens, merges = ["a", "b", "B", "Ġ", "1", "Ċ"], []
    for _ in range(rng.randint(0, 12)):
        pair = rng.choice(tokens), rng.choice(tokens)
        if "".join(pair) not in tokens:
            merges.append(pair)
            tokens.append("".join(pair))
    if rng.random() < 0.4:  # as files that were converted from ranks have them
        made = rng.sample(tokens[6:], len(tokens) - 6)
        cuts = [(token[:at], token[at:]) for token in made for at in range(1, len(token))]
        return [pair for pair in cuts if set(pair) <= set(tokens)]
    return rng.sample(merges, len(merges)) if rng.random() < 0.2 else merges


def random_pre_tokenizer(rng):
    pattern = {"Regex": rng.choice([row for row in SPLITS.values() if row.kernel]).pattern}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    steps = [
        [BYTE_LEVEL | {"add_prefix_space": rng.random() < 0.5, "use_regex": rng.random() < 0.7}],
        [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL],
        [
            rng.choice([split, split | {"behavior": "Removed", "invert": True}]),
            BYTE_LEVEL | {"use_regex": False},
        ],
    ]
    return {"type": "Sequence", "pretokenizers": rng.choice(steps)}


def random_file(rng):
    contents = sorted(
        {"".join(rng.choices("ab< \n_", k=rng.randint(2, 3))) for _ in range(rng.randint(0, 4))}
    )
    return byte_level_file(
        random_merges(rng),
        [{"content": text} | {flag: rng.random() < 0.3 for flag in NO_FLAGS} for text in contents],
        lacking=rng.choice(["", "", "x"]),
        model={"ignore_merges": rng.random() < 0.3},
        normalizer=rng.choice([None, {"type": "NFC"}]),
        pre_tokenizer=random_pre_tokenizer(rng),
    )


def test_random_files_give_the_librarys_ids_and_declare_what_they_keep(tmp_path):
    rng, in_our_kernels = random.Random(0), 0
    for _ in range(150):
        record = random_file(rng)
        parts = CHARACTERS + [entry["content"] for entry in record["added_tokens"]]
        texts = ["".join(rng.choices(parts, k=rng.randint(0, 14))) for _ in range(30)]
        file = write_json(tmp_path / "tokenizer.json", record)
        tokenizer, batch = bese.load(file), Batch.of([text.encode() for text in texts])
        in_our_kernels += not isinstance(tokenizer.model, LibraryModel)
        for policy in "text", "token":
            ids, offsets = tokenizer.encode_batch(texts, special_text=policy)
            assert unpack(ids, offsets) == library_ids(file, texts, policy), record
            kept = (policy == "token" and tokenizer.normalize_around_specials(batch)) or tokenizer.normalize(
                batch
            )
            assert tokenizer.decode_documents(ids, offsets).to_list() == kept.to_list(), record
            assert tokenizer.byte_table().base_bytes[ids].sum() == kept.size
    assert in_our_kernels > 100


@pytest.mark.parametrize(
    ("flags", "text", "pieces"),
    [
        ({"lstrip": True}, "a \n<m> b", ["a", "<m>", " ", "b"]),
        ({"rstrip": True}, "a <m>\u3000 b", ["a", " ", "<m>", "b"]),
        ({"single_word": True}, "<m>_ <m>", ["<", "m", ">", "_", " ", "<m>"]),
    ],
)
def test_worked_examples(tmp_path, flags, text, pieces):
    tokenizer = bese.load(
        write_json(tmp_path / "file.json", byte_level_file(added=[{"content": "<m>"} | flags]))
    )
    assert [tokenizer.vocab[token] for token in tokenizer.encode(text)] == pieces


def test_the_error_policy_minds_only_special_tokens(tmp_path):
    added = [{"content": "<plain>"}, {"content": "<special>", "special": True}]
    tokenizer = bese.load(write_json(tmp_path / "file.json", byte_level_file(added=added)))
    assert tokenizer.encode("<plain>", special_text="error") == [256]
    with pytest.raises(bese.InputError, match="'<special>' at byte 8"):
        tokenizer.encode_batch(["fine", "<plain> <special>"], special_text="error")
