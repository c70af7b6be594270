"""Each trainer's own way to read its files, written from its source. None of it uses the project's code."""

import itertools
import struct

import numpy as np


def read_llmc(folder, split):
    tokens = []
    for path in sorted(folder.glob(f"*_{split}_*.bin")):
        magic, version, count, *rest = struct.unpack("<256i", path.read_bytes()[:1024])
        ids = np.fromfile(path, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version], offset=1024)
        assert (len(ids), set(rest)) == (count, {0})
        tokens += ids.tolist()
    return tokens


def read_nanogpt(folder, split):
    return np.fromfile(folder / f"{split}.bin", np.uint16).tolist()


def read_megatron(folder, split):
    """Return the documents, by way of their sequences' lengths and offsets."""
    index, data = ((folder / f"fineweb_{split}{suffix}").read_bytes() for suffix in (".idx", ".bin"))
    magic, version, code, sequences, boundaries = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version) == (b"MMIDIDX\0\0", 1)
    numbers = struct.unpack(f"<{sequences}i{sequences}q{boundaries}q", index[34:])
    lengths, offsets = numbers[:sequences], numbers[sequences : 2 * sequences]
    assert numbers[2 * sequences :] == tuple(range(sequences + 1))
    dtype = {8: "<u2", 4: "<i4"}[code]
    return [np.frombuffer(data, dtype, *place).tolist() for place in zip(lengths, offsets, strict=True)]


def read_datatrove(folder, split):
    """Return each file's documents."""
    files = []
    for path in sorted(folder.glob(f"{split}/*.ds")):
        name_and_width, count, _ = path.with_suffix(".ds.metadata").read_text().split("\n")
        ids = np.fromfile(path, f"<u{name_and_width.split('|')[1]}").tolist()
        ends = np.fromfile(path.with_suffix(".ds.index"), "<u8").tolist()
        assert len(ids) == int(count) == ends[-1]
        files.append([ids[start:stop] for start, stop in itertools.pairwise([0, *ends])])
    return files


def read_tokens(shard_format, folder, split):
    if shard_format == "megatron":
        return [token for document in read_megatron(folder, split) for token in document]
    if shard_format == "datatrove":
        return [token for file in read_datatrove(folder, split) for document in file for token in document]
    return (read_nanogpt if shard_format == "nanogpt" else read_llmc)(folder, split)


def write_megatron(prefix, documents):
    """As Megatron's script does: a document is a list of sequences, and an empty one has none."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = [len(sequence) for sequence in sequences]
    offsets = [4 * sum(lengths[:number]) for number in range(len(lengths))]
    boundaries = list(itertools.accumulate(map(len, documents), initial=0))
    prefix.with_suffix(".bin").write_bytes(np.array([*itertools.chain(*sequences)], "<i4").tobytes())
    prefix.with_suffix(".idx").write_bytes(
        struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, len(lengths), len(boundaries))
        + struct.pack(f"<{len(lengths)}i{len(offsets)}q{len(boundaries)}q", *lengths, *offsets, *boundaries)
    )


def tree(folder):
    """Return every file's content, and None for each folder, by its path within `folder`."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def cut_into(shard_tokens, shard_format):
    """The arguments for shards of this size, if the format has more than one."""
    size = {} if shard_format in ("nanogpt", "megatron") else {"shard_tokens": shard_tokens}
    return {"shard_format": shard_format, **size}
