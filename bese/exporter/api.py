"""`bese.export`: check the arguments, take up any earlier work, and encode the rest."""

import functools
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from bese.corpus.options import ReadOptions
from bese.corpus.reading import Corpus, CorpusLike
from bese.corpus.validation import choose_validation
from bese.corpus.workers import Workers, start_workers
from bese.errors import InputError, check_choice, check_count, warn
from bese.exporter.encoding import encode_documents
from bese.exporter.folder import ExportFolder
from bese.exporter.plan import Plan
from bese.exporter.resume import AnotherExport, check_same_plan, skip_finished
from bese.exporter.writer import Writer
from bese.formats.manifest import Manifest
from bese.formats.shard import DEFAULT_PREFIX, DEFAULT_SHARD_TOKENS, MAX_SHARD_TOKENS, MAX_VOCAB_SIZE
from bese.tokenizers import Tokenizer
from bese.tokenizers.loading import as_tokenizer
from bese.tokenizers.specials import SPECIAL_POLICIES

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
) -> dict[str, Any]:
    """Write shards, the tokenizer, its byte table and a manifest. Returns what the manifest holds.

    The first `val_docs` documents are validation; None picks the share that the commands do. The training
    split ends with the last whole document within `max_tokens`. `scheduler` is a Dask cluster's address.
    """
    tokenizer, path = as_tokenizer(tokenizer), Path(out_dir)
    if tokenizer.vocab_size > MAX_VOCAB_SIZE:
        raise InputError(
            f"the tokenizer has {tokenizer.vocab_size:,} ids, and uint16 shards hold at most "
            f"{MAX_VOCAB_SIZE:,}. Use a smaller one."
        )
    check_count("shard_tokens", shard_tokens, 1, MAX_SHARD_TOKENS)
    check_count("max_tokens", max_tokens, 1, 10**18)
    check_choice("policy for special text", special_text, SPECIAL_POLICIES)
    if not re.fullmatch(r"\w[\w.-]*", prefix):
        raise InputError(f"the prefix {prefix!r} cannot begin a file name. Use letters, digits, - and _.")
    source = Corpus(corpus, read, shard_dir=path)
    val_docs = choose_validation(source, val_docs)
    plan = Plan(tokenizer, prefix, val_docs, int(shard_tokens), int(max_tokens or 0), special_text)
    with start_workers(threads, scheduler) as workers, ExportFolder.claim(path, plan) as folder:
        manifest = _go_on_or_start_over(source, plan, folder, workers, overwrite)
    _warn_about(manifest, plan)
    return json.loads(manifest.to_json())


def _go_on_or_start_over(
    corpus: Corpus, plan: Plan, folder: ExportFolder, workers: Workers, overwrite: bool
) -> Manifest:
    if folder.earlier and overwrite:
        next(corpus.peek(), None)  # a wrong reader flag should fail before anything is removed
    if folder.earlier and not (overwrite and corpus.one_shot):  # a stream could not be read a second time
        try:
            return _export(corpus, plan, folder, workers, folder.earlier)
        except AnotherExport as difference:
            if not overwrite:
                state = "another" if folder.complete else "an unfinished"
                raise InputError(
                    f"{folder.path}: it holds {state} export, {difference}. Choose another folder, or pass "
                    "--overwrite to replace it."
                ) from None
            logger.info(f"replacing an export {difference}")
    folder.clear()
    return _export(corpus, plan, folder, workers, None)


def _export(
    corpus: Corpus, plan: Plan, folder: ExportFolder, workers: Workers, earlier: Manifest | None
) -> Manifest:
    encode = functools.partial(encode_documents, plan.tokenizer, plan.special_text)
    if earlier:
        check_same_plan(earlier, plan)
        if folder.complete and earlier.reader != corpus.options.to_record():
            raise AnotherExport("made with other flags for reading the corpus")
        if not folder.holds_intact(earlier):
            if folder.complete:
                raise AnotherExport("with a damaged or missing file")
            logger.info("starting over, since the unfinished export is damaged")
            folder.clear()
            earlier = None
    with Writer(folder, plan, corpus, workers.count()) as writer:
        with corpus.start_pass(workers, "exporting") as reading:
            rest = skip_finished(reading, earlier, writer.digest, folder.complete) if earlier else None
            if earlier and folder.complete:
                logger.info(f"{folder.path} already holds this export")
                return earlier
            writer.start(earlier)
            if rest is None or writer.add(encode(rest)):
                all(writer.add(encoded) for _, encoded in reading.map(encode))
        return writer.finish()


def _warn_about(manifest: Manifest, plan: Plan) -> None:
    val, train = manifest.splits["val"], manifest.splits["train"]
    if val.documents < plan.val_docs:
        warn(f"the corpus has only {val.documents:,} documents, so all are validation. Lower --val-docs.")
    if not manifest.whole_corpus and not train.documents:
        warn("not even the first training document fits the token budget. Raise --max-tokens.")
    if plan.tokenizer.defect:
        warn(f"scores on these shards will be wrong: {plan.tokenizer.defect}.")
    if manifest.unknown_tokens:
        warn(
            f"{manifest.unknown_tokens:,} tokens are <unk>, for text that is outside the vocabulary and is "
            "lost."
        )
