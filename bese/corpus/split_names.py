"""Tell which files are named for training, validation and testing."""

import re
from collections import defaultdict

from bese.corpus.reading import Corpus
from bese.corpus.suffixes import path_without_format

SPLIT_WORD = re.compile(r"(?<![a-z])(?:(train(?:ing)?)|(val(?:id(?:ation)?)?|dev)|(test))(?:set)?(?![a-z])")
TRAIN, VAL, TEST = 1, 2, 3  # the groups of SPLIT_WORD


def named_splits(corpus: Corpus) -> dict[str, int]:
    """Return the split of each file that is named for one, or nothing unless there are two splits.

    An article may be called "Blood test". So a word counts only if another split's file or folder is named
    alike, or if most of the files beside it have such a word too. A few such files among many others in a
    folder are articles too.
    """
    names = [file.name for source in corpus.sources for file in source.files]
    words: dict[str, list[tuple[str, int]]] = {}  # for each name, a pattern and a split for each word in it
    splits_by_pattern, named_files = defaultdict(set), defaultdict[str, list[bool]](list)
    for name in names:
        path = re.sub(r"\d+", "0", path_without_format(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))
        words[name] = []
        for word in SPLIT_WORD.finditer(path):
            pattern = f"{path[: word.start()]}*{path[word.end() :].partition('/')[0]}"
            words[name].append((pattern, word.lastindex or TRAIN))
            splits_by_pattern[pattern].add(word.lastindex)
        named_files[name.rpartition("/")[0]].append(bool(SPLIT_WORD.search(path.rpartition("/")[2])))
    mostly_named = {folder: 2 * sum(flags) > len(flags) for folder, flags in named_files.items()}
    named = {}
    for name, found in words.items():
        folder = name.rpartition("/")[0]
        if alike := [split for pattern, split in found if len(splits_by_pattern[pattern]) > 1]:
            named[name] = alike[-1]
        elif found and mostly_named[folder] and found[-1][0].count("/") == name.count("/"):
            named[name] = found[-1][1]
    for source in corpus.sources:
        files = [file for file in source.files if file.name in named]
        if 10 * len(files) < len(source.files) and 10 * sum(f.size or 0 for f in files) < (
            source.stored_bytes or 0
        ):
            named = {name: split for name, split in named.items() if name not in {f.name for f in files}}
    if len(set(named.values())) < 2:
        return {}
    return named if VAL in named.values() else {name: min(split, VAL) for name, split in named.items()}
