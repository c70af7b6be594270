"""`bese.export` checks its arguments, resumes any earlier work, and encodes the rest."""

import contextlib
import dataclasses
import errno
import json
import logging
import numbers
import os
import re
from collections.abc import Sequence
from typing import Any

from bese.arguments import as_path, check_flag, check_type
from bese.corpus.hashing import hash_documents
from bese.corpus.options import ReadOptions
from bese.corpus.reading import Corpus, CorpusLike
from bese.corpus.selection import Request, Splits, ValDocs, choose_splits, find_difference, peek_batches
from bese.corpus.unlearned import avoid_learned_text
from bese.corpus.workers import Workers, start_workers
from bese.display import count_of
from bese.errors import InputError, check_choice, check_count, warn
from bese.exporter.encoding import Encoder
from bese.exporter.folder import ExportFolder, read_manifest_or_journal
from bese.exporter.mixing import Mixer, NothingToTrainOn
from bese.exporter.plan import (
    BYTE_TABLE_NAME,
    ExportMismatch,
    Plan,
    adapt_to_earlier_export,
    check_same_plan,
    choose_layout,
)
from bese.exporter.sidecar import needs_sidecar
from bese.exporter.writer import Writer
from bese.formats.files import lock_folder
from bese.formats.shard import DEFAULT_PREFIX, DEFAULT_SHARD_TOKENS, MAX_SHARD_TOKENS
from bese.formats.shard_formats import SHARD_FORMATS
from bese.formats.shard_formats.base import Cut
from bese.shards.manifest import Manifest, is_export
from bese.shards.tokenizer import open_tokenizer, specials_strip_space
from bese.tokenizers import Tokenizer
from bese.tokenizers.specials import SPECIAL_POLICIES
from bpe_fast import Batch
from bpe_fast.warm_up import compiling_ahead

OTHER_CORPUS = "made from a corpus that differs from this one"
SHUFFLE_SPACE = (
    "A shuffle needs room for the training tokens twice. Free some space and run the same command again; it "
    "goes on where it stopped."
)
LONGEST_PREFIX = 200  # in bytes, so that the longest name fits a file system's 255

logger = logging.getLogger(__name__)


def export(
    corpus: CorpusLike,
    tokenizer: Tokenizer | str | os.PathLike,
    out_dir: str | os.PathLike,
    val_docs: ValDocs = "auto",
    threads: int | None = None,
    *,
    val_corpus: CorpusLike | None = None,
    weights: Sequence[float] | None = None,
    shuffle: int | None = None,
    dedup: bool = False,
    leaks: str = "drop",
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

    Validation is `val_corpus`, or the first `val_docs` documents. With neither, it is chosen as the commands
    choose it, but text in memory has none unless `val_docs` is None. Training documents that leak it are
    dropped, unless `leaks` is "keep". `weights` are the sources' shares of the tokens, `shuffle` is a seed,
    and `dedup` keeps only the first of equal documents.

    Training ends with the last whole document within `max_tokens`. `scheduler` is a Dask cluster's address.
    `shard_format` names the trainer: golf, llmc, nanogpt, megatron or datatrove. The last three close each
    document with EOS. The first two open it with BOS, and close it with EOS only if `eos` is True.
    `transform` is as for `bese.load`. Where no table can count the validation tokens' bytes, sidecars do.
    """
    path = as_path("out_dir", out_dir)
    check_type("shard_tokens", shard_tokens, numbers.Integral, "a whole number")
    check_count("shard_tokens", shard_tokens, 1, MAX_SHARD_TOKENS)
    check_count("threads", threads, least=1)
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
    if layout.format.cut is Cut.NOWHERE and shard_tokens != DEFAULT_SHARD_TOKENS:
        raise InputError(f"{shard_format} keeps each split in one file. Leave out --shard-tokens.")

    # An export goes on with the selection that it began with, and reads its files as it did then.
    recorded = None if overwrite or not path.is_dir() else read_manifest_or_journal(path)
    earlier = recorded if recorded and recorded.has_documents else None
    if earlier and earlier.reader.get("legacy"):
        read = dataclasses.replace(read or ReadOptions(), legacy=True)
    source = Corpus(corpus, read, shard_dir=path)
    held_out = None if val_corpus is None else Corpus(val_corpus, read, shard_dir=path)
    request = Request(val_docs, held_out, weights, shuffle, dedup, leaks, max_tokens is not None)
    try:
        with compiling_ahead([("encode", tokenizer.vocab_size), ("split", tokenizer.split)], threads):
            splits = _find_splits(source, request, tokenizer, earlier)
            has_sidecars = not earlier and needs_sidecar(
                tokenizer, splits.validation.sections(), special_text
            )
            plan = Plan(
                tokenizer,
                f"tokenizer{tokenizer.file_suffix}",
                dataclasses.replace(layout, has_sidecars=has_sidecars),
                prefix,
                splits.selection,
                sum(splits.selection.heads) or splits.validation.texts,
                int(shard_tokens),
                int(max_tokens or 0),
                special_text,
            )
            plan = adapt_to_earlier_export(plan, earlier) if earlier else plan
            with start_workers(threads, scheduler) as workers, lock_folder(path):
                folder = ExportFolder(path, plan, read_manifest_or_journal(path))
                manifest = _resume_or_start_over(splits, folder, workers, overwrite)
                warn_about_export(manifest, plan)
    except ExportMismatch as difference:
        state = "another" if is_export(path) else "an unfinished"
        raise InputError(
            f"{path}: it holds {state} export, {difference}. Choose another folder, or pass --overwrite to "
            "replace it."
        ) from None
    return json.loads(manifest.to_json())


def _find_splits(corpus: Corpus, request: Request, tokenizer: Tokenizer, earlier: Manifest | None) -> Splits:
    if earlier:
        if difference := find_difference(earlier.selection, corpus, request):
            raise ExportMismatch(difference)
        return Splits(corpus, earlier.selection, request.val_corpus)
    splits = choose_splits(corpus, request)
    if splits.selection.validation not in ("given", "first"):
        splits = avoid_learned_text(splits, tokenizer.provenance)
    splits.announce()
    return splits


def _resume_or_start_over(
    splits: Splits, folder: ExportFolder, workers: Workers, overwrite: bool
) -> Manifest:
    if folder.earlier and overwrite:
        for source in splits.sources:  # A wrong reader flag must fail before anything is removed.
            next(peek_batches(source), None)
    if folder.earlier and not (overwrite and any(source.one_shot for source in splits.sources)):
        try:
            return _export(splits, folder, workers, folder.earlier)
        except ExportMismatch as difference:
            if not overwrite:
                raise
            logger.info(f"replacing an export {difference}")
    folder.clear()
    return _export(splits, folder, workers, None)


def _export(splits: Splits, folder: ExportFolder, workers: Workers, earlier: Manifest | None) -> Manifest:
    """Write the export, after any `earlier` work. Raise ExportMismatch if that work is another export's."""
    plan, validation = folder.plan, splits.validation
    if earlier:
        check_same_plan(earlier, plan)
        if folder.complete and earlier.reader != splits.corpus.options.to_record():
            raise ExportMismatch("made with other flags for reading the corpus")
        if not folder.holds_intact(earlier):
            if folder.complete:
                raise ExportMismatch("with a damaged or missing file")
            logger.info("starting over, since the unfinished export is damaged")
            folder.clear()
            earlier = None
    find_leaks = splits.leak_finder() if splits.selection.leaks == "drop" and validation.size else None
    encoder = Encoder(plan.tokenizer, plan.layout, plan.special_text, find_leaks=find_leaks)
    try:
        with contextlib.ExitStack() as stack:
            with splits.corpus.start_pass(workers, "exporting") as reading:
                mixer = Mixer(splits, reading, workers, encoder, plan.max_tokens)
                stack.callback(mixer.close)
                if earlier:
                    _skip_finished(earlier, validation, mixer, folder)
                    if folder.complete:
                        return earlier
                writer = Writer(folder, splits, mixer, workers.count(), earlier or plan.empty_manifest)
                _encode_the_rest(validation, encoder, mixer, stack.enter_context(writer), workers)
            _check_training(splits, mixer)
            if missing := writer.missing_space():
                raise InputError(f"{folder.path}: the disk lacks {missing:,} bytes. {SHUFFLE_SPACE}")
            return writer.finish()
    except NothingToTrainOn:
        folder.rewind_to(plan.empty_manifest)
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and splits.selection.shuffle is not None:
            raise InputError(f"{folder.path}: the disk is full. {SHUFFLE_SPACE}") from None
        raise


def _skip_finished(earlier: Manifest, validation: Batch, mixer: Mixer, folder: ExportFolder) -> None:
    """Read past the earlier export's documents, and make sure that they are the same."""
    done = earlier.splits["val"].documents
    mixer.readers[0].digest.update(hash_documents(validation)[:done].data)
    mixer.skip(earlier)
    has_begun_training = folder.complete or any(source.read for source in earlier.sources)
    is_same = mixer.source_digest == earlier.source_digest and not (
        has_begun_training and done < validation.texts
    )
    if is_same and folder.complete:  # The corpus may have grown.
        rest = mixer.documents(lambda: folder.read_origins(earlier.origins.size if earlier.origins else 0))
        is_same = not any(len(documents.origins) for documents in rest) and mixer.sources == earlier.sources
    if not is_same:
        raise ExportMismatch(OTHER_CORPUS)
    done += sum(source.documents for source in earlier.sources)
    logger.info(
        f"{folder.path} already holds this export"
        if folder.complete
        else f"resuming after {done:,} documents"
    )


def _encode_the_rest(
    validation: Batch, encoder: Encoder, mixer: Mixer, writer: Writer, workers: Workers
) -> None:
    rest = validation.section(writer.val.documents, validation.texts).sections(workers.chunk_bytes)
    for_validation = dataclasses.replace(encoder, with_lengths=encoder.layout.has_sidecars, find_leaks=None)
    for encoded in workers.map(for_validation, rest):
        writer.add_validation(encoded)
    for documents in mixer.documents(writer.origins):
        if writer.has_shuffled and len(documents.origins):  # It belongs among those that are written.
            raise ExportMismatch(OTHER_CORPUS)
        writer.add(documents)


def _check_training(splits: Splits, mixer: Mixer) -> None:
    """Refuse an export with no training document, unless the user made every document validation."""
    sources = mixer.sources
    if any(source.documents for source in sources):
        return
    if any(source.epochs is None for source in sources):
        raise NothingToTrainOn(
            "not even the first training document fits the token budget. Raise --max-tokens."
        )
    if mixer.dropped.leaks:
        raise NothingToTrainOn(
            "every training document is a copy of validation text, so nothing is left to train on. Name "
            "another validation set, or add text."
        )
    if not splits.validation.texts or splits.selection.validation in ("given", "named"):
        raise NothingToTrainOn("the corpus has no documents to train on. Check its files.")


def warn_about_export(manifest: Manifest, plan: Plan) -> None:
    suits_script = plan.layout.format.name == "golf" and plan.tokenizer.file_suffix == ".model"
    if plan.layout.has_sidecars:
        logger.info(
            "a score must use the byte sidecars, since this tokenizer's table would count too many bytes"
        )
    elif suits_script and (miscount := plan.tokenizer.model.challenge_miscount):
        warn(f"the challenge's script would miscount this model: {miscount}. Score with {BYTE_TABLE_NAME}.")
    if manifest.dropped_bytes:
        _warn_about_dropped_bytes(manifest.dropped_bytes, plan)
    if manifest.unknown_tokens:
        warn(f"{manifest.unknown_tokens:,} tokens are <unk>, so text that is outside the vocabulary is lost.")


def _warn_about_dropped_bytes(dropped: int, plan: Plan) -> None:
    causes = []
    if missing := plan.tokenizer.missing_bytes:
        causes.append(f"The vocabulary cannot spell the byte values {missing.hex(' ')}.")
    if plan.special_text == "token" and specials_strip_space(plan.tokenizer):
        causes.append("A special token swallows the white space beside it.")
    warn(
        f"the tokenizer dropped {count_of(dropped, 'byte')} of the corpus, as its own library would. "
        f"{' '.join(causes)}"
    )
