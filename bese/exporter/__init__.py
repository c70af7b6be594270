"""A corpus and a tokenizer become a folder of shards. An export that was cut off goes on where it stopped."""

from bese.exporter.api import export

__all__ = ["export"]
