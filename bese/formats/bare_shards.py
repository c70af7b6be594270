"""Without a manifest, train_gpt.py learns about shards from their tokenizer and their sidecars."""

from pathlib import Path

import numpy as np
import sentencepiece

from bese.errors import InputError
from bese.formats.byte_table import CASEOPS_MARKERS, SENTENCEPIECE_SPACE, ByteTable
from bese.formats.files import parse_json_object
from bese.formats.published_bese import CONTROL_IDS, is_published_bese, parse_published_bese
from bese.formats.shard import count_shard_tokens, map_shard, sidecar_of

ROUND_TRIP_PROBE = " Two  spaces,\ta tab,\r\nthe \ufb01 ligature, \u2581 and \U0001f600.\n\n"
MARKER_SAMPLE = 1 << 22  # tokens
MAX_LITERAL_MARKERS = 0.001  # Plain text holds a marker's character now and then, up to this share.


def caseops_ids(tokenizer_file: Path) -> list[int]:
    """Return the ids of the CaseOps markers, if this is a SentencePiece model that has them."""
    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=tokenizer_file.read_bytes())
    except RuntimeError:
        return []
    ids = [model.piece_to_id(marker) for marker in CASEOPS_MARKERS]
    return [] if model.unk_id() in ids else ids


def is_transformed(val_shards: list[Path], markers: list[int]) -> bool:
    """Return True if the shards are under CaseOps, which puts a marker in every few words."""
    tokens = map_shard(val_shards[0])[:MARKER_SAMPLE] if val_shards else np.zeros(0)
    return bool(np.isin(tokens, markers).sum() > MAX_LITERAL_MARKERS * len(tokens))


def find_sidecars(val_shards: list[Path]) -> list[Path]:
    sidecars = [sidecar_of(path) for path in val_shards]
    if not any(path.exists() for path in sidecars):
        return []
    for shard, sidecar in zip(val_shards, sidecars, strict=True):
        if count_shard_tokens(sidecar) != count_shard_tokens(shard):
            raise InputError(f"{sidecar}: it needs one count for each token of {shard.name}. Write it again.")
    return sidecars


def read_foreign_tokenizer(content: bytes) -> tuple[ByteTable, int | None, bool | None]:
    """Return the byte table, the BOS id and `lossless`, which is False if a probe shows a loss, or None."""
    model = sentencepiece.SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(content)
    except RuntimeError:
        try:
            record = parse_json_object(content)
        except ValueError as error:
            raise ValueError(f"it is no SentencePiece model, and {error}") from None
        if not is_published_bese(record):
            raise ValueError("it is JSON, but not a published BESE file") from None
        return parse_published_bese(record).byte_table(), CONTROL_IDS[1], False
    escapes_spaces = SENTENCEPIECE_SPACE in model.normalize("a b")
    if escapes_spaces and model.is_unknown(model.piece_to_id(SENTENCEPIECE_SPACE)):
        raise ValueError("it has no piece for a lone space, so spaces would count 3 bytes and flatter scores")
    round_trips = model.decode(model.encode(ROUND_TRIP_PROBE)) == ROUND_TRIP_PROBE
    bos_id = model.bos_id() if model.bos_id() >= 0 else None
    return ByteTable.from_sentencepiece(model), bos_id, None if round_trips else False
