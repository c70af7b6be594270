"""`bese.export` checks its arguments, resumes any earlier work, and encodes the rest."""

import itertools
import json
import logging
import numbers
import os
import re
from typing import Any

from bese.arguments import as_path, check_flag, check_type
from bese.corpus.chunks import Notes
from bese.corpus.options import ReadOptions
from bese.corpus.reading import Corpus, CorpusLike, CorpusPass
from bese.corpus.shards.tokenizer import open_tokenizer
from bese.corpus.validation import choose_validation
from bese.corpus.workers import Workers, start_workers
from bese.errors import InputError, check_choice, check_count
from bese.exporter.encoding import BatchEncoder
from bese.exporter.final_warnings import warn_about_export
from bese.exporter.folder import ExportFolder, read_manifest_or_journal
from bese.exporter.plan import Plan, choose_layout
from bese.exporter.resume import ExportMismatch, adapt_to_earlier_export, check_same_plan, skip_finished
from bese.exporter.sidecar import validation_counts
from bese.exporter.writer import Writer
from bese.formats.files import lock_folder
from bese.formats.manifest import Manifest
from bese.formats.shard import DEFAULT_PREFIX, DEFAULT_SHARD_TOKENS, MAX_SHARD_TOKENS
from bese.formats.shard_formats import SHARD_FORMATS
from bese.tokenizers import Tokenizer
from bese.tokenizers.specials import SPECIAL_POLICIES
from bpe_fast import Batch

LONGEST_PREFIX = 200  # in bytes, so that the longest name fits a file system's 255

logger = logging.getLogger(__name__)


def export(
    corpus: CorpusLike,
    tokenizer: Tokenizer | str | os.PathLike,
    out_dir: str | os.PathLike,
    val_docs: int | None = 0,
    threads: int | None = None,
    *,
    shard_tokens: int = DEFAULT_SHARD_TOKENS,
    max_tokens: int | None = None,
    prefix: str = DEFAULT_PREFIX,
    special_text: str = "text",
    overwrite: bool = False,
    scheduler: str | None = None,
    read: ReadOptions | None = None,
    shard_format: str = "golf",
    eos: bool = False,
    transform: str | None = None,
) -> dict[str, Any]:
    """Write shards, the tokenizer, its byte table and a manifest. Return what the manifest holds.

    The first `val_docs` documents are validation; None picks the share that the commands do. The training
    split ends with the last whole document within `max_tokens`. `scheduler` is a Dask cluster's address.
    `shard_format` names the trainer: golf, llmc, nanogpt, megatron or datatrove. The last three close each
    document with EOS. The first two open it with BOS, and close it with EOS only if `eos` is True.
    `transform` is as for `bese.load`. With CaseOps, sidecar files count the validation tokens' bytes.
    """
    path = as_path("out_dir", out_dir)
    check_type("shard_tokens", shard_tokens, numbers.Integral, "a whole number")
    check_count("shard_tokens", shard_tokens, 1, MAX_SHARD_TOKENS)
    check_count("max_tokens", max_tokens, 1, 10**18)
    check_type("prefix", prefix, str, f"text, such as {DEFAULT_PREFIX!r}")
    if not re.fullmatch(r"\w[\w.-]*", prefix) or len(prefix.encode()) > LONGEST_PREFIX:
        raise InputError(
            f"the prefix {prefix!r:.60} cannot begin a file name. Use a few letters, digits, - and _."
        )
    check_choice("special_text policy", special_text, SPECIAL_POLICIES)
    check_choice("shard_format", shard_format, SHARD_FORMATS)
    check_flag("overwrite", overwrite)
    check_flag("eos", eos)
    check_type("read", read, ReadOptions | None, "a bese.ReadOptions")
    tokenizer = open_tokenizer(tokenizer, transform)
    layout = choose_layout(tokenizer, SHARD_FORMATS[shard_format], eos)
    source = Corpus(corpus, read, shard_dir=path)
    plan = Plan(
        tokenizer,
        f"tokenizer{tokenizer.file_suffix}",
        layout,
        prefix,
        choose_validation(source, val_docs),
        int(shard_tokens),
        int(max_tokens or 0),
        special_text,
    )
    with start_workers(threads, scheduler) as workers, lock_folder(path):
        recorded = read_manifest_or_journal(path)
        if recorded and recorded.all_shards() and not overwrite:
            plan = adapt_to_earlier_export(plan, recorded)
        manifest = _resume_or_start_over(source, ExportFolder(path, plan, recorded), workers, overwrite)
        warn_about_export(path, manifest, plan)
    return json.loads(manifest.to_json())


def _resume_or_start_over(
    corpus: Corpus, folder: ExportFolder, workers: Workers, overwrite: bool
) -> Manifest:
    if folder.earlier and overwrite:
        next(corpus.sources[0].peek()).load(
            Notes()
        )  # A wrong reader flag must fail before anything is removed.
    if folder.earlier and not (overwrite and any(s.one_shot for s in corpus.sources)):
        try:
            return _export(corpus, folder, workers, folder.earlier)
        except ExportMismatch as difference:
            if not overwrite:
                state = "another" if folder.complete else "an unfinished"
                raise InputError(
                    f"{folder.path}: it holds {state} export, {difference}. Choose another folder, or pass "
                    "--overwrite to replace it."
                ) from None
            logger.info(f"replacing an export {difference}")
    folder.clear()
    return _export(corpus, folder, workers, None)


def _export(corpus: Corpus, folder: ExportFolder, workers: Workers, earlier: Manifest | None) -> Manifest:
    """Write the export, after any `earlier` work. Raise ExportMismatch if that work is another export's."""
    if earlier:
        check_same_plan(earlier, folder.plan)
        if folder.complete and earlier.reader != corpus.options.to_record():
            raise ExportMismatch("made with other flags for reading the corpus")
        if not folder.holds_intact(earlier):
            if folder.complete:
                raise ExportMismatch("with a damaged or missing file")
            logger.info("starting over, since the unfinished export is damaged")
            folder.clear()
            earlier = None
    with Writer(folder, corpus, workers.count()) as writer:
        with corpus.start_pass(workers, "exporting") as reading:
            rest = skip_finished(reading, earlier, writer.digest, folder.complete) if earlier else None
            if earlier and folder.complete:
                logger.info(f"{folder.path} already holds this export")
                return earlier
            writer.start(earlier)
            _encode_the_rest(rest, reading, folder.plan, writer)
        return writer.finish()


def _encode_the_rest(first_batch: Batch | None, reading: CorpusPass, plan: Plan, writer: Writer) -> None:
    needs_lengths = plan.layout.has_sidecars and writer.validation_documents < plan.val_docs
    encode = BatchEncoder(plan.tokenizer, plan.layout, plan.special_text, needs_lengths)
    first = [] if first_batch is None else [encode(first_batch)]
    for encoded in itertools.chain(first, (encoded for _, encoded in reading.map(encode))):
        writer.add(encoded, validation_counts(encoded, writer.validation_documents, plan))
        if writer.validation_documents == plan.val_docs:
            encode.with_lengths = False
        if not writer.within_budget:
            return
