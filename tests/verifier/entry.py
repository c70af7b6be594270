"""Shard folders as other programs write them: no manifest, and whatever table the entrant made."""

import numpy as np

from tests.support import with_bos, write_shard


def write_entry(folder, tokenizer, val, train=()):
    write_shard(folder / "fineweb_val_000000.bin", with_bos(tokenizer, val))
    if train:
        write_shard(folder / "fineweb_train_000000.bin", with_bos(tokenizer, train))
    return folder


def write_lut(path, base_bytes, has_leading_space=None):
    leading = np.zeros(len(base_bytes), bool) if has_leading_space is None else has_leading_space
    boundary = np.arange(len(base_bytes)) < 4
    np.savez(path, base_bytes=np.int16(base_bytes), has_leading_space=leading, is_boundary_token=boundary)
    return path


def true_lengths(tokenizer):
    return np.array([len(tokenizer.decode_bytes([token])) for token in range(tokenizer.vocab_size)])


def codes(report):
    return {problem.code for problem in report.problems}


def message(report, code):
    return next(problem.message for problem in report.problems if problem.code == code)
