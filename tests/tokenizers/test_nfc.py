import random
import unicodedata

from bese.tokenizers.published.nfc import to_nfc
from bpe_fast.batch import Batch, Scratch
from tests.tokenizers.peers import run_with_old_library


def nfc(texts):
    return to_nfc(Batch.of(texts), Scratch()).to_list()


def test_every_character_that_can_change_gives_the_librarys_result():
    characters = map(chr, [*range(0xD800), *range(0xE000, 0x30000)])
    active = [
        one for one in characters if unicodedata.combining(one) or not unicodedata.is_normalized("NFD", one)
    ]
    active = [one for one in active if not "각" < one < "힣"]
    pool = [
        *active,
        *unicodedata.normalize("NFD", "".join(active)),
        *"aeo\0 가" * 200,
        *map(chr, range(0x1100, 0x11C5)),
    ]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pool, k=rng.randint(0, 6))) for _ in range(10000)]
    texts += [form for one in active for form in (one, f"{one}\u0323", unicodedata.normalize("NFD", one))]
    script = "print(json.dumps(list(map(tokenizers.normalizers.NFC().normalize_str, given))))"
    assert nfc([text.encode() for text in texts]) == [
        text.encode() for text in run_with_old_library(script, texts)
    ]


def test_real_text_and_its_decomposed_form(real_texts):
    texts = real_texts + [unicodedata.normalize("NFD", text) for text in real_texts]
    assert nfc([text.encode() for text in texts]) == [
        unicodedata.normalize("NFC", text).encode() for text in texts
    ]


def test_nothing_composes_across_texts_or_bytes_that_are_not_utf_8():
    texts = [b"e", b"\xcc\x81", b"e\xcc", b"\x81", b"e\xff\xcc\x81", b"\xe1\x84\x80\x80\xe1\x85\xa1"]
    assert nfc([*texts, b"e\xcc\x81"]) == [*texts, "é".encode()]


def test_a_long_run_of_marks_is_put_in_order():
    count = 100_000  # ordering these by insertion would take minutes
    expected = "ạ" + "\u0323" * (count - 1) + "\u0301" * count
    assert nfc([("a" + "\u0301\u0323" * count).encode()]) == [expected.encode()]
