import bese
from bese.verifier.losses import LOSS_KINDS, count_losses, estimate_lost_bits
from bpe_fast import Batch
from tests.support import prose
from tests.tokenizers.peers import byte_level_file, write_json


def test_one_accent_costs_a_few_bits_and_is_no_lost_case(tmp_path):
    tokenizer = bese.load(write_json(tmp_path / "nfc.json", byte_level_file(normalizer={"type": "NFC"})))
    source = Batch.of([text.encode() for text in ["a cafe\u0301 here", *prose(500)]])
    kept = tokenizer.normalize(source)
    assert 0 < estimate_lost_bits(source, kept, keeps_positions=False) < 100
    lost = dict(zip(LOSS_KINDS, count_losses(source, kept, keeps_positions=False).sum(axis=0), strict=True))
    assert lost == dict.fromkeys(LOSS_KINDS, 0) | {"non_ascii": 3}
