"""Go on merging from a BPE. Every old id keeps its meaning, and the new ones follow the last.

The old tokenizer encodes the text, and the new merges are learned from its tokens. They apply after all old
merges, so a text's new tokens are always runs of its old ones.
"""

import dataclasses
import logging

import numpy as np
import orjson

from bese import progress
from bese.errors import InputError
from bese.tokenizer_training.merges import gather_pieces
from bese.tokenizer_training.settings import Settings
from bese.tokenizer_training.text import TrainingText
from bese.tokenizers import Tokenizer
from bese.tokenizers.conversion import as_tokenizer_json
from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.parsing import parse_tokenizer
from bese.tokenizers.provenance import Provenance
from bese.tokenizers.published.writing import named_merges
from bpe_fast import Batch
from bpe_fast.batch import Scratch
from bpe_fast.model import MAX_TOKENS
from bpe_fast.split import split_batch
from bpe_fast.threads import map_on_threads
from bpe_fast.training.trainer import Pair, continue_merges

logger = logging.getLogger(__name__)


def learn_extension(text: TrainingText, settings: Settings) -> Tokenizer:
    base, size = settings.base, settings.vocab_size
    assert base and isinstance(base.model, BpeModel)
    model = base.model
    try:
        record = orjson.loads(as_tokenizer_json(base))
    except ValueError as error:
        if base.foreign_file:
            raise InputError(f"cannot extend this tokenizer: {error}. Train a new one.") from None
        logger.info(f"the file is one of ours, and no tokenizer.json: {error}")
        extended = Tokenizer(model.with_merges(_learn_merges(text, model, size)), base.transforms)
        extended.provenance = _provenance(text, base)
        return extended

    # Some old tokens are made by no merge. A merge that spells one is left out, so a few spare are learned.
    unmerged = base.vocab_size - model.bpe.size
    merges = _learn_merges(text, model, size + min(2 * unmerged + 16, size - base.vocab_size + 16))
    vocab = (
        record["model"]["vocab"] | {token.text: token.id for token in model.added or ()} | base.special_tokens
    )
    names = {token: name for name, token in vocab.items()}
    pairs, next_id = named_merges(model, names), base.vocab_size
    for token, (left, right) in enumerate(merges, base.vocab_size):
        if next_id < size and left in names and right in names and names[left] + names[right] not in vocab:
            names[token] = names[left] + names[right]
            pairs.append([names[left], names[right]])
            vocab[names[token]], next_id = next_id, next_id + 1
    record["model"] |= {"vocab": vocab, "merges": pairs, "trained_on": _provenance(text, base).to_record()}
    return parse_tokenizer(orjson.dumps(record))


def describe_saving(base: Tokenizer, extended: Tokenizer, held_out: Batch) -> str:
    if not held_out.size:
        return "no text was held out, so the tokens saved are not measured"
    before, after = (len(one.encode_documents(held_out)[0]) - held_out.texts for one in (base, extended))
    return (
        f"{held_out.size:,} held-out bytes take {after:,} tokens instead of {before:,}: {before - after:,} "
        f"tokens saved ({(before - after) / max(before, 1):.1%})"
    )


def _learn_merges(text: TrainingText, model: BpeModel, size: int) -> list[Pair]:
    """Return pairs of ids. The first makes the id after the model's last."""
    crosses_words, threads = model.bpe.cross_words_after is not None, text.workers.count()
    batches, counts = gather_pieces(text, "none" if crosses_words else model.split)

    def encode(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        return model.encode(
            batch, split_batch(batch, model.split, Scratch()) if crosses_words else batch, None
        )

    encoded = list(map_on_threads(encode, (part for batch in batches for part in batch.sections()), threads))
    frozen = np.zeros(model.vocab_size, bool)
    if model.whole_characters:
        frozen[model.alphabet.spelling.spell(bytes(range(128, 256)))] = True
    with progress.task("merging", size - model.vocab_size, "merges") as advance:
        learned = continue_merges(encoded, counts, frozen, min(size, MAX_TOKENS), threads, advance)
    return [(left, right) for left, right, _ in learned.tolist()]


def _provenance(text: TrainingText, base: Tokenizer) -> Provenance:
    """The sample of learned documents covers those of the old tokenizer too."""
    older = base.provenance.smallest_hashes if base.provenance else ()
    return dataclasses.replace(
        text.provenance, smallest_hashes=tuple(sorted({*text.provenance.smallest_hashes, *older}))
    )
