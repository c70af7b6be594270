"""The protocol that every kind of tokenizer follows."""

import dataclasses
import functools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bese.errors import InputError, check_choice, check_count, warn
from bese.formats.byte_table import ByteTable
from bese.formats.files import write_atomically
from bese.tokenizers.batching import Joiner, as_batch, as_bytes, group_texts, keep_freed_memory
from bese.tokenizers.provenance import Provenance
from bese.tokenizers.specials import SPECIAL_POLICIES, Encoded, Specials, encode_around, special_pattern
from bpe_fast import Batch
from bpe_fast.model import id_dtype
from bpe_fast.threads import share_work

FILE_FORMAT = "bese-tokenizer"
FILE_VERSION = 1


class Tokenizer(ABC):
    """Turns text into ids and back. It can be pickled, and shared between threads.

    The methods down to `save` are public. The rest serve the exporter and the verifier.
    """

    description: str
    vocab_size: int
    lossless: bool  # does every text decode back exactly?
    split = "none"
    specials: Specials
    provenance: Provenance | None = None
    foreign_file: bytes | None = None  # another program's file, which is saved as it came
    file_suffix = ".json"
    loses_only_unknowns = False  # lossless on any text that yields no unknown token
    drops_unknowns = False  # text outside the vocabulary becomes an <unk> that counts no bytes
    keeps_positions = True  # `normalize` replaces bytes one for one
    defect = ""  # why its byte counts are wrong, if they are known to be

    @property
    def bos_id(self) -> int:
        return self.specials.bos

    @property
    def eos_id(self) -> int | None:
        return self.specials.eos

    @property
    def pad_id(self) -> int | None:
        return self.specials.pad

    @property
    def special_tokens(self) -> dict[str, int]:
        """The id of each control and special token, by its text."""
        return self.specials.ids

    @functools.cached_property
    def vocab(self) -> list[str]:
        """A readable piece for each id."""
        pieces = self._pieces()
        for text, token in self.special_tokens.items():
            pieces[token] = text
        return pieces

    @property
    def merges(self) -> list[tuple[int, int]]:
        """(left id, right id) in the order learned. Empty for a kind that has no merges."""
        return []

    def encode(self, text: str | bytes, *, special_text: str = "text") -> list[int]:
        """The ids of one text, with no BOS.

        Text that spells a special token is ordinary "text", becomes that "token", or is an "error".
        """
        return self._encode_checked(Batch.of([as_bytes(text)]), special_text)[0].tolist()

    def encode_batch(
        self, texts: Iterable[str | bytes], *, special_text: str = "text", threads: int | None = None
    ) -> Encoded:
        """Returns flat ids and offsets: text i is `ids[offsets[i]:offsets[i + 1]]`."""
        if isinstance(texts, str | bytes):
            raise InputError("encode_batch takes a list of texts. For one text, call encode.")
        check_count("threads", threads, least=1)
        keep_freed_memory()
        groups, size = group_texts(list(texts))
        joiner = Joiner(size, id_dtype(self.vocab_size))

        def encode_group(number: int) -> None:
            joiner.add(number, self._encode_checked(as_batch(groups[number]), special_text))

        share_work(encode_group, range(len(groups)), threads)
        return joiner.finish()

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Bytes that are not UTF-8 become U+FFFD; `decode_bytes` keeps them."""
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Sequence[int] | np.ndarray) -> bytes:
        array = np.asarray(ids if isinstance(ids, Sequence | np.ndarray) else list(ids))
        valid = array.dtype.kind in "iu" and array.size and 0 <= array.min() <= array.max() < self.vocab_size
        if array.ndim != 1:
            raise InputError("decode takes one flat list of ids.")
        if array.size and not valid:
            wrong = next((item for item in array.tolist() if item not in range(self.vocab_size)), array[0])
            raise InputError(f"{wrong} is no id of this tokenizer. Give ids from 0 to {self.vocab_size - 1}.")
        return self.decode_documents(array.astype(np.int64), np.array([0, len(array)])).text(0)

    def save(self, path: str | os.PathLike) -> None:
        write_atomically(Path(path), self.file_content)

    def encode_documents(self, batch: Batch, special_text: str = "text") -> Encoded:
        """Each document as BOS, then its tokens."""
        return self._encode_with_policy(batch, self.bos_id, special_text, self.specials.counted)

    @abstractmethod
    def decode_documents(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        """The ids must be in range."""

    def normalize(self, batch: Batch) -> Batch:
        """What the tokenizer declares that it keeps of each text."""
        return batch

    def normalize_around_specials(self, batch: Batch) -> Batch | None:
        """The same where special text becomes its token, or None if that would make no difference."""
        if not self.specials.counted:
            return None
        cut_texts = list(map(special_pattern(self.specials.counted).split, batch.to_list()))
        if max(map(len, cut_texts), default=1) == 1:
            return None
        for parts in cut_texts:
            parts[::2] = self.normalize(Batch.of(parts[::2])).to_list()
        return Batch.of([b"".join(parts) for parts in cut_texts])

    @abstractmethod
    def byte_table(self) -> ByteTable: ...

    def entrants_table(self, bos: int) -> ByteTable:
        """The table that another program would use with this tokenizer, and with `bos` as its BOS."""
        table = self.byte_table()
        is_bos = (np.arange(self.vocab_size) == bos) & (bos in self.special_tokens.values())
        return dataclasses.replace(table, base_bytes=table.base_bytes * ~is_bos)

    def true_lengths(self, ids: np.ndarray) -> np.ndarray:
        """The bytes that each id but the first really stands for, whatever any table claims."""
        return self.byte_table().target_bytes(ids[:-1], ids[1:])

    @functools.cached_property
    def file_content(self) -> bytes:
        if self.foreign_file is not None:
            return self.foreign_file
        record = {"format": FILE_FORMAT, "version": FILE_VERSION, "vocab_size": self.vocab_size}
        record["special_tokens"] = list(self.specials.tokens)
        if self.provenance:
            record["trained_on"] = self.provenance.to_record()
        lines = (f'  "{key}": {json.dumps(value)}' for key, value in (record | self._record()).items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()

    def __reduce__(self) -> tuple[Any, ...]:
        from bese.tokenizers.loading import unpickle_tokenizer  # it imports every subclass

        return unpickle_tokenizer, (self.file_content, self.split)

    def __repr__(self) -> str:
        return f"<Tokenizer: {self.description}>"

    @abstractmethod
    def _encode(self, batch: Batch, bos: int | None) -> Encoded: ...

    @abstractmethod
    def _pieces(self) -> list[str]: ...

    @abstractmethod
    def _record(self) -> dict[str, Any]:
        """The kind's own fields in the tokenizer file."""

    def _encode_with_policy(
        self, batch: Batch, bos: int | None, policy: str, tokens: dict[str, int]
    ) -> Encoded:
        check_choice("policy for special text", policy, SPECIAL_POLICIES)
        if policy == "text" or not tokens:
            return self._encode(batch, bos)
        return encode_around(tokens, policy, batch, bos, lambda stretches: self._encode(stretches, None))

    def _encode_checked(self, batch: Batch, policy: str) -> Encoded:
        ids, offsets = self._encode_with_policy(batch, None, policy, self.special_tokens)
        if self.loses_only_unknowns and (unknown := np.flatnonzero(ids == self.specials.unk)).size:
            text = int(np.searchsorted(offsets, unknown[0], "right")) - 1
            place = int(self.byte_table().base_bytes[ids[offsets[text] : unknown[0]]].sum())
            character = batch.text(text)[place : place + 4].decode(errors="replace")[:1]
            warn(
                f"{len(unknown):,} bytes, starting with {character!r}, are outside the vocabulary. Each "
                "became <unk> and cannot be decoded. Train on text that holds them, or use --model bpe."
            )
        return ids, offsets
