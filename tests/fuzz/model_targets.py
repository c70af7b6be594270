"""The readers of artifacts and of the files that `bese compress` writes.

Checksums stop most damage, so half of the cases are sealed again and reach the parser behind them.
"""

import lzma
import zlib
from pathlib import Path

from tests.fuzz.mutations import mutate, mutate_bytes

FROZEN = Path(__file__).parents[1] / "fixtures"
TEXT = b"The nation's work, 1961."


def reseal_artifact(rng, content):
    is_xz = content.startswith(b"\xfd7zXZ")
    stream = lzma.LZMADecompressor() if is_xz else zlib.decompressobj()
    payload = stream.decompress(content)
    index, newline, arrays = payload.partition(b"\n")
    in_index = payload.startswith(b"{") and rng.randrange(4)
    payload = mutate(rng, index) + newline + arrays if in_index else mutate_bytes(rng, payload)
    return (lzma.compress(payload, preset=0) if is_xz else zlib.compress(payload)) + stream.unused_data


def artifact(folder):
    from bese.gpt import load_artifact  # Only these targets need torch.

    paths = [*sorted(FROZEN.glob("gpt/artifacts/*.ptz")), FROZEN / "gpt/int6/final_model.int6.ptz"]
    originals = {path: load_artifact(path) for path in paths}

    def try_case(rng, place):
        path, is_resealed = rng.choice(paths), rng.randrange(2)
        (place / "a.ptz").write_bytes(
            (reseal_artifact if is_resealed else mutate_bytes)(rng, path.read_bytes())
        )
        weights = load_artifact(place / "a.ptz")
        assert all(isinstance(name, str) and tensor.is_floating_point() for name, tensor in weights.items())
        if not is_resealed:
            assert weights.keys() == originals[path].keys()
            assert all(tensor.equal(originals[path][name]) for name, tensor in weights.items())

    return try_case


def compressed_file(folder):
    from bese.compression.coding import compress, decompress
    from bese.gpt import load_run

    run = load_run(FROZEN / "compressed/run", device="cpu")
    samples = {compress(run, TEXT, mode=mode): TEXT for mode in ("stream", "documents")}
    assert all(decompress(run, content, "a.besz") == text for content, text in samples.items())
    first_version = (FROZEN / "compressed/version1_stride5.besz").read_bytes()
    samples[first_version] = decompress(run, first_version, "a.besz")

    def try_case(rng, place):
        sample = rng.choice(list(samples))
        body = mutate_bytes(rng, sample[:-4])
        content = body + (zlib.crc32(body).to_bytes(4, "little") if rng.randrange(2) else sample[-4:])
        (place / "a.besz").write_bytes(content)
        assert decompress(run, content, "a.besz") == samples[sample]

    return try_case


MODEL_TARGETS = {target.__name__: target for target in (artifact, compressed_file)}
