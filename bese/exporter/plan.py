"""A `Plan` holds everything that decides an export's bytes, apart from the corpus. Restarts keep it."""

import dataclasses
import functools
import hashlib
import logging
from dataclasses import dataclass
from typing import Any

from bese.errors import InputError
from bese.formats.shard import MAX_VOCAB_SIZE, SPLITS
from bese.formats.shard_formats import SHARD_FORMATS, ShardFormat
from bese.legacy.tokenizer import as_recorded
from bese.shards.layout import Layout, Marks
from bese.shards.manifest import Manifest, Selection, SourceEntry, SplitEntry, TableEntry, TokenizerEntry
from bese.tokenizers import Tokenizer

BYTE_TABLE_NAME = "byte_table.npz"

logger = logging.getLogger(__name__)


def choose_layout(tokenizer: Tokenizer, shard_format: ShardFormat, eos: bool) -> Layout:
    """Choose the id type and the document marks, or refuse a tokenizer that the format cannot hold."""
    dtype = shard_format.id_type(tokenizer.vocab_size)
    if dtype is None:
        wide = [
            name for name, known in SHARD_FORMATS.items() if known.id_type(tokenizer.vocab_size) is not None
        ]
        raise InputError(
            f"the tokenizer has {tokenizer.vocab_size:,} ids, and {shard_format.name} shards hold at most "
            f"{MAX_VOCAB_SIZE:,}. Choose a --shard-format with 32-bit ids: {', '.join(wide)}."
        )
    if eos and tokenizer.eos_id is None:
        raise InputError("the tokenizer has no EOS. Leave out --eos, or use a tokenizer that has one.")
    if shard_format.opens_with_bos:
        marks = Marks(tokenizer.bos_id, tokenizer.eos_id if eos else None)
    elif tokenizer.eos_id is None:
        logger.info(
            f"the tokenizer has no EOS, so its BOS (id {tokenizer.bos_id}) closes each document instead."
        )
        marks = Marks(eos=tokenizer.bos_id)
    else:
        marks = Marks(eos=tokenizer.eos_id)
    return Layout(shard_format, dtype, marks, has_sidecars=False)


@dataclass(frozen=True)
class Plan:
    tokenizer: Tokenizer
    tokenizer_name: str  # of its copy in the folder
    layout: Layout
    prefix: str
    selection: Selection
    val_docs: int
    shard_tokens: int
    max_tokens: int  # 0 means that there is no budget.
    special_text: str

    @property
    def settings(self) -> dict[str, Any]:
        marks = self.layout.marks
        return {
            "val_docs": self.val_docs,
            "shard_tokens": self.shard_tokens,
            "max_tokens": self.max_tokens,
            "special_text": self.special_text,
            "shard_format": self.layout.format.name,
            "eos": marks.bos is not None and marks.eos is not None,  # The other formats always write it.
        }

    @functools.cached_property
    def small_files(self) -> dict[str, bytes]:
        """Return the content of the tokenizer's copy and of the byte table, by file name."""
        tokenizer = self.tokenizer
        table = self.layout.marks.adapt_table(tokenizer.byte_table(), tokenizer.bos_id)
        return {
            self.tokenizer_name: tokenizer.file_content,
            BYTE_TABLE_NAME: table.to_npz(tokenizer.description, self.tokenizer_name),
        }

    @functools.cached_property
    def empty_manifest(self) -> Manifest:
        tokenizer = self.tokenizer
        sha256 = {name: hashlib.sha256(content).hexdigest() for name, content in self.small_files.items()}
        return Manifest(
            self.prefix,
            TokenizerEntry(
                self.tokenizer_name,
                sha256[self.tokenizer_name],
                tokenizer.description,
                tokenizer.vocab_size,
                tokenizer.bos_id,
                tokenizer.lossless,
            ),
            TableEntry(BYTE_TABLE_NAME, sha256[BYTE_TABLE_NAME]),
            reader={},
            splits={split: SplitEntry(0, 0, 0, []) for split in SPLITS},
            selection=self.selection,
            sources=[SourceEntry() for _ in self.selection.heads],
            settings=self.settings,
            layout=self.layout.to_entry(),
        )


class ExportMismatch(Exception):
    """The folder's export is not the one asked for. The message says how it differs."""


def adapt_to_earlier_export(plan: Plan, earlier: Manifest) -> Plan:
    """Change the plan to match an earlier export, whose release may have kept the tokenizer differently."""
    tokenizer = as_recorded(plan.tokenizer, earlier)
    if tokenizer is not plan.tokenizer:
        layout = choose_layout(tokenizer, plan.layout.format, plan.settings["eos"])
        plan = dataclasses.replace(
            plan, tokenizer=tokenizer, tokenizer_name=earlier.tokenizer.file, layout=layout
        )
    has_sidecars = Layout.of(earlier).has_sidecars or not tokenizer.table_counts_source
    return dataclasses.replace(plan, layout=dataclasses.replace(plan.layout, has_sidecars=has_sidecars))


def check_same_plan(earlier: Manifest, plan: Plan) -> None:
    """Raise ExportMismatch at the first setting in which the earlier export differs from the plan."""
    wanted = plan.empty_manifest
    if _tokenizer_identity(earlier) != _tokenizer_identity(wanted):
        raise ExportMismatch("made with a different tokenizer, --split or --transform")
    settings = earlier.settings | {"prefix": earlier.prefix}
    for name, value in (plan.settings | {"prefix": plan.prefix}).items():
        flag, before = f"--{name.replace('_', '-')}", settings.get(name)
        if before != value and isinstance(value, bool):
            raise ExportMismatch(f"made {'with' if before else 'without'} {flag}")
        if before != value:
            raise ExportMismatch(f"made with {flag} {before} instead of {value}")
    if earlier.selection != wanted.selection:
        raise ExportMismatch("whose documents were selected otherwise")
    if earlier.layout != wanted.layout or not _has_planned_names(earlier, plan):
        raise ExportMismatch("whose files are laid out differently")


def _tokenizer_identity(manifest: Manifest) -> tuple[str, str, int]:
    """Return what identifies a tokenizer."""
    return manifest.tokenizer.file, manifest.tokenizer.sha256, manifest.tokenizer.bos_id


def _has_planned_names(manifest: Manifest, plan: Plan) -> bool:
    return all(
        shard.file_names() == plan.layout.file_names(plan.prefix, name, number)
        for name, split in manifest.splits.items()
        for number, shard in enumerate(split.shards)
    )
