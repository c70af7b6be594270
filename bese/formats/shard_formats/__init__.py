"""This package has one module for each trainer's way to store tokens. Read `base.py` first.

The exporter and the verifier know only `ShardFormat`. To add a format, write a subclass and list it below.
"""

from bese.formats.shard_formats.base import ShardFormat
from bese.formats.shard_formats.datatrove import DatatroveFormat
from bese.formats.shard_formats.golf import GolfFormat
from bese.formats.shard_formats.llmc import LlmcFormat
from bese.formats.shard_formats.megatron import MegatronFormat
from bese.formats.shard_formats.nanogpt import NanoGptFormat

# A folder with no manifest is taken for the first of these that recognizes its files.
SHARD_FORMATS: dict[str, ShardFormat] = {
    shard_format.name: shard_format
    for shard_format in (GolfFormat(), LlmcFormat(), MegatronFormat(), NanoGptFormat(), DatatroveFormat())
}


def is_export_name(name: str) -> bool:
    """Return True if some format gives this name, relative to the export's folder, to a shard or an index."""
    return any(shard_format.own_names.fullmatch(name) for shard_format in SHARD_FORMATS.values())


def is_sidecar_name(name: str) -> bool:
    """Return True if some format gives this name to the sidecar of one of its shards."""
    shard = name.removesuffix(".bytes") if name.endswith(".bytes") else "_".join(name.rsplit("_bytes_", 1))
    return any(
        known.own_names.fullmatch(shard) and known.sidecar_name(shard) == name
        for known in SHARD_FORMATS.values()
    )


__all__ = ["SHARD_FORMATS", "ShardFormat", "is_export_name", "is_sidecar_name"]
