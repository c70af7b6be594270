"""Find the files of a corpus that repeat an earlier one.

Only files that share a size, or a name apart from its suffixes, are opened. Their first documents are
compared before the rest, so files that differ are hardly read.
"""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Hashable

from bese import progress
from bese.corpus.chunks import CHUNK_BYTES, Notes
from bese.corpus.options import ReadOptions
from bese.corpus.readers.dispatch import file_chunks
from bese.corpus.suffixes import format_by_suffix, path_without_format
from bese.errors import InputError
from bese.storage.stored_file import StoredFile

DOCUMENTS_COMPARED = (1, None)  # first one, then all
SMALL_CHUNK_BYTES = 1 << 16


class CopyFinder:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._first_with: dict[Hashable, StoredFile] = {}
        self._digest = functools.cache(self._digest_documents)

    def original_of(self, file: StoredFile, scope: str) -> StoredFile | None:
        """Return an earlier file with the same documents. Release 0.2 compared only within one `scope`."""
        if (same := self._first_with.setdefault(("identity", file.identity), file)) is not file:
            return same
        if file.one_shot or file.size == 0:
            return None
        keys: list[Hashable] = [("name", path_without_format(file.name), self._options.legacy and scope)]
        # A small text file is one document among many, and equal documents are for --dedup to drop.
        is_document = format_by_suffix(file.name) in ("txt", None) and (file.size or 0) < CHUNK_BYTES
        if file.size and not is_document and not self._options.legacy:
            keys.append(("size", file.size))
        return next(filter(None, (self._find(key, file, 0) for key in keys)), None)

    def _find(self, key: Hashable, file: StoredFile, step: int) -> StoredFile | None:
        """Enter the file under `key`. If another has that key, tell the two apart by the next digest."""
        first = self._first_with.setdefault(key, file)
        if first is file:
            return None
        if step == len(DOCUMENTS_COMPARED):
            return first
        documents = DOCUMENTS_COMPARED[step]
        self._first_with.setdefault((key, self._digest(first, documents)), first)
        return self._find((key, self._digest(file, documents)), file, step + 1)

    def _digest_documents(self, file: StoredFile, count: int | None) -> Hashable:
        digest, done = hashlib.sha256(), 0
        chunks = file_chunks([file], self._options, SMALL_CHUNK_BYTES if count else CHUNK_BYTES)
        label = None if count else f"comparing {file.name} with a file like it"
        try:
            with contextlib.closing(chunks), progress.task(label, file.size) as advance:
                for chunk in chunks:
                    documents = chunk.load(Notes()).to_list()
                    for document in itertools.islice(documents, count):
                        digest.update(len(document).to_bytes(8) + document)
                    advance(done := done + chunk.stored_bytes)
                    if count and documents:
                        break
        except InputError:  # The pass that reads the file will report it.
            return file.identity
        return digest.digest()
