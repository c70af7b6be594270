"""`Tokenizer` holds the three stages, and handles what they all share: special text, batches and files."""

import base64
import dataclasses
import functools
import json
import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bese.arguments import as_path, check_flag
from bese.errors import InputError, check_choice, check_count, warn
from bese.formats.byte_table import ByteTable
from bese.formats.files import write_atomically
from bese.tokenizers.batching import IdCollector, as_batch, as_bytes, as_ids, group_texts, keep_freed_memory
from bese.tokenizers.loss import Loss
from bese.tokenizers.missing_bytes import count_bytes
from bese.tokenizers.offsets import character_starts, trim_spaces, widen_to_characters
from bese.tokenizers.pipeline import Pipeline, invert
from bese.tokenizers.provenance import Provenance
from bese.tokenizers.short import MAX_IDS, ShortPaths
from bese.tokenizers.specials import SPECIAL_POLICIES, Encoded
from bese.tokenizers.stages import TokenModel, Transform
from bpe_fast.batch import Batch, Scratch
from bpe_fast.model import id_dtype
from bpe_fast.threads import lazy, run_on_threads

FILE_FORMAT = "bese-tokenizer"
FILE_VERSION = 2


class Tokenizer:
    """A tokenizer turns text into ids and back. It can be pickled, and shared between threads.

    The methods down to `save` are public. The rest serve the exporter and the verifier.
    """

    provenance: Provenance | None = None
    saving = ""  # Extending a tokenizer notes here what that saved on held-out text.
    foreign_file: bytes | None = None  # the content of another program's file
    file_suffix, file_version = ".json", FILE_VERSION

    def __init__(self, model: TokenModel, transforms: Sequence[Transform] = ()) -> None:
        self.transforms, self.split, self.model = tuple(transforms), model.split, model
        self.specials, self.vocab_size = model.specials, model.vocab_size
        self.bos_id, self.eos_id, self.pad_id = model.specials.bos, model.specials.eos, model.specials.pad
        self.loss = functools.reduce(operator.or_, (stage.loss for stage in self.transforms), model.loss)
        self.lossless = not self.loss
        self.transform = next((stage.name for stage in self.transforms if stage.name), "none")
        self.table_counts_source = all(stage.table_counts_source for stage in self.transforms)
        self.description = model.description
        if self.transform != "none":
            self.description += f", {self.transform} transform"
        self.description += f", {self.vocab_size:,} ids"
        if Loss.MISCOUNTS_SPACES in self.loss:
            self.description += ", MISCOUNTS spaces"
        self.missing_bytes = model.missing_bytes
        self.foreign_options: dict[str, Any] = {}  # how that file was read, where its content does not say

    @property
    def special_tokens(self) -> dict[str, int]:
        """Return the id of each control and special token, by its text."""
        return self.specials.ids

    @lazy
    def vocab(self) -> list[str]:
        """Return a readable piece for each id."""
        pieces = self.model.readable_tokens()
        for text, token in self.special_tokens.items():
            pieces[token] = text
        return pieces

    @property
    def merges(self) -> list[tuple[int, int]]:
        """Return (left id, right id) in the order learned. The list is empty if the model has no merges."""
        return self.model.merges

    def encode(self, text: str | bytes, *, special_text: str = "text") -> list[int]:
        """Return the ids of one text, with no BOS.

        `special_text` decides what happens to text that spells a special token. With "text" it is ordinary
        text, with "token" it becomes that token, and with "error" it raises InputError.
        """
        if special_text == "text" and (ids := self._short.encode(text)) is not None:
            return ids
        return self._encode_checked(Batch.of([as_bytes(text)]), special_text)[0].tolist()

    def encode_batch(
        self, texts: Iterable[str | bytes], *, special_text: str = "text", threads: int | None = None
    ) -> Encoded:
        """Return flat ids and offsets: text i is `ids[offsets[i]:offsets[i + 1]]`."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise InputError("encode_batch takes a list of texts. For one text, call encode.")
        check_count("threads", threads, least=1)
        keep_freed_memory()
        groups, size = group_texts(list(texts))
        collector = IdCollector(size, id_dtype(self.vocab_size))

        def encode_group(number: int) -> None:
            collector.add(number, self._encode_checked(as_batch(groups[number]), special_text))

        run_on_threads(encode_group, range(len(groups)), threads)
        return collector.finish()

    def encode_with_offsets(
        self, text: str | bytes, *, special_text: str = "text"
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the ids of `encode`, and the (start, stop) of the source that each stands for.

        They count the characters of a str, where a token that holds part of a character spans all of it. They
        count the bytes of a bytes, which a lossless tokenizer's spans cover once. A marker's span is empty.
        """
        source = as_bytes(text)
        pipeline = self._pipeline_for(Batch.of([source]), special_text, in_documents=False)
        ids, spans = pipeline.encode_with_spans(source, whole_characters=isinstance(text, str))
        if isinstance(text, str):
            data = np.frombuffer(source, np.uint8)
            spans = np.searchsorted(character_starts(data), widen_to_characters(data, spans))
        tokens, pairs = ids.tolist(), [(start, stop) for start, stop in spans.tolist()]
        if isinstance(text, str) and (step := self.model.offset_trimming):
            added = {token.id for token in self.model.added or ()}  # These may have taken white space along.
            forms = [b"" if token in added else pipeline.token_forms.texts[token] for token in tokens]
            trim_spaces(text, pairs, forms, bool(step.get("add_prefix_space")))
        return tokens, pairs

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Return the text. Bytes that are not UTF-8 become U+FFFD; `decode_bytes` keeps them."""
        if (text := self._short.decode(ids)) is not None:
            return text
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Sequence[int] | np.ndarray) -> bytes:
        """Return the exact bytes that the ids stand for."""
        listed = ids.tolist() if isinstance(ids, np.ndarray) and ids.size <= MAX_IDS else ids
        if (text := self._short.decode_bytes(listed)) is not None:
            return text
        array = as_ids(ids, self.vocab_size)
        return self.decode_documents(array, np.array([0, len(array)])).text(0)

    def save(self, path: str | os.PathLike, *, overwrite: bool = False) -> None:
        """Write a file that `load` opens as this tokenizer. A foreign file that says enough stays as it is.

        Without `overwrite`, only a tokenizer is replaced, and not one that a run, export or model needs.
        """
        from bese.tokenizers.loading import check_tokenizer_output  # That module imports this one.

        check_flag("overwrite", overwrite)
        path = as_path("path", path)
        check_tokenizer_output(path, self.file_content, overwrite)
        write_atomically(path, self.file_content)

    def encode_documents(self, batch: Batch, special_text: str = "text") -> Encoded:
        """Return flat ids and offsets, in which each document's tokens follow a BOS."""
        return self._pipeline_for(batch, special_text, in_documents=True).encode(batch, self.bos_id)

    def encode_with_source_lengths(
        self, batch: Batch, special_text: str = "text"
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return what `encode_documents` does, and the number of source bytes that each id stands for.

        A sidecar stores these numbers where the byte table would count too much.
        """
        pipeline = self._pipeline_for(batch, special_text, in_documents=True)
        return pipeline.encode_with_source_lengths(batch, self.bos_id)

    def before_split(self, batch: Batch, scratch: Scratch) -> Batch:
        """Return the transformed texts between all added tokens, as the splitter would get them."""
        return self._with_all_specials.prepare(batch, scratch)[0]

    def decode_documents(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        """Return the text of each document. The caller must have checked that the ids are in range."""
        literals = self._plain.untransformed
        places = np.flatnonzero(np.isin(ids, list(literals))) if literals else offsets[:0]
        if len(places) == 0:
            return invert(self.transforms, self.model.decode(ids, offsets))
        cuts = np.union1d(offsets, np.concatenate([places, places + 1]))
        parts = invert(self.transforms, self.model.decode(ids, cuts)).to_list()
        for part, token in zip(np.searchsorted(cuts, places).tolist(), ids[places].tolist(), strict=True):
            parts[part] = literals[token]
        joined = Batch.of(parts)
        return Batch(joined.data, joined.offsets[np.searchsorted(cuts, offsets)])

    def normalize(self, batch: Batch) -> Batch:
        """Return what is left of each text after the losses that the tokenizer declares."""
        return batch if self.lossless else self._plain.keep(batch)

    def normalize_around_specials(self, batch: Batch) -> Batch | None:
        """Do as `normalize` does, but let special text become tokens. Return None if there is none."""
        pipeline = self._with_counted_specials
        return pipeline.keep(batch) if pipeline.find_special_text(batch) else None

    def byte_table(self) -> ByteTable:
        """Return each id's byte count. If `table_counts_source` is False, markers count as text."""
        return self._byte_table

    def entrants_table(self, bos: int) -> ByteTable:
        """Return the table that another program would use with this tokenizer, and with `bos` as its BOS."""
        if self.foreign_file and (table := self.model.challenge_table()):
            return table
        table = self.byte_table()
        base_bytes = table.base_bytes.copy()
        if bos in self.special_tokens.values():
            base_bytes[bos] = 0
        return dataclasses.replace(table, base_bytes=base_bytes)

    def true_lengths(self, ids: np.ndarray) -> np.ndarray:
        """Return the true byte count of each id after the first, even where a byte table miscounts."""
        return self.model.true_lengths(ids, self.byte_table().target_bytes(ids[:-1], ids[1:]))

    @lazy
    def file_content(self) -> bytes:
        return self.serialize()

    def serialize(self) -> bytes:
        record = {"format": FILE_FORMAT, "version": self.file_version, "vocab_size": self.vocab_size}
        if self.foreign_file is None:
            record["special_tokens"] = list(self.specials.tokens)
            stages = ({} if self.transform == "none" else {"transform": self.transform}) | self.model.record()
        elif self.foreign_options:
            stages = {"model": "foreign", **self.foreign_options}
            stages["file"] = base64.b64encode(self.foreign_file).decode()
        else:
            return self.foreign_file
        if self.provenance:
            record["trained_on"] = self.provenance.to_record()
        lines = (f'  "{key}": {json.dumps(value)}' for key, value in (record | stages).items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()

    def __repr__(self) -> str:
        return f"<Tokenizer: {self.description}>"

    @lazy
    def _byte_table(self) -> ByteTable:
        stages = [stage for stage in self.transforms if stage.table_counts_source]
        markers = "".join(marker for stage in stages for marker in stage.markers)
        return self.model.byte_table(markers.encode())

    @lazy
    def _short(self) -> ShortPaths:
        return ShortPaths(self._plain, self.vocab_size)

    @lazy
    def _plain(self) -> Pipeline:
        return Pipeline(self.model, self.transforms, {})

    @lazy
    def _with_counted_specials(self) -> Pipeline:
        return Pipeline(self.model, self.transforms, self.model.matchable(self.specials.counted))

    @lazy
    def _with_all_specials(self) -> Pipeline:
        return Pipeline(self.model, self.transforms, self.model.matchable(self.special_tokens))

    def _pipeline_for(self, batch: Batch, policy: str, in_documents: bool) -> Pipeline:
        """Return the pipeline that follows a policy for special text. Under "error", check the batch."""
        check_choice("policy for special text", policy, SPECIAL_POLICIES)
        if policy == "text":
            return self._plain
        pipeline = self._with_counted_specials if in_documents else self._with_all_specials
        if policy == "token":
            return pipeline
        pipeline.refuse_special_text(batch)
        return self._plain

    def _encode_checked(self, batch: Batch, policy: str) -> Encoded:
        """Encode the batch with no BOS, and warn of any bytes that were lost."""
        ids, offsets = self._pipeline_for(batch, policy, in_documents=False).encode(batch, None)
        if dropped := count_bytes(batch, self.missing_bytes):
            example = next(byte for byte in self.missing_bytes if count_bytes(batch, bytes([byte])))
            warn(
                f"{dropped:,} bytes, such as 0x{example:02X}, have no token in this vocabulary. They were "
                "dropped, as its own library drops them. Use another tokenizer to keep them."
            )
        if Loss.UNKNOWN_BYTES in self.loss and (unknown := np.flatnonzero(ids == self.specials.unk)).size:
            text = int(np.searchsorted(offsets, unknown[0], "right")) - 1
            place = len(self.decode_bytes(ids[offsets[text] : unknown[0]]))
            character = batch.text(text)[place : place + 4].decode(errors="replace")[:1]
            warn(
                f"{len(unknown):,} bytes, starting with {character!r}, are outside the vocabulary. Each "
                "became <unk> and cannot be decoded. Train on text that holds them, or use --model bpe."
            )
        return ids, offsets
