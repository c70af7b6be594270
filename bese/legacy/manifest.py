"""Upgrade a manifest, or an unfinished export's journal, of version 1 or 2.

Those exports joined their sources, took the first documents for validation, and looked for no leaks.
"""

from typing import Any

from bese.formats.files import typed_field


def upgrade_manifest(record: dict[str, Any]) -> dict[str, Any]:
    if record["version"] >= 3:
        return record
    splits, reader = typed_field(record, "splits", dict), typed_field(record, "reader", dict)
    val, train = (typed_field(splits, name, dict) for name in ("val", "train"))
    settings = typed_field({"settings": {}} | record, "settings", dict)
    documents = typed_field(train, "documents", int)
    source = {name: train.get(name) for name in ("documents", "tokens", "source_bytes")}
    return record | {
        "reader": reader | {"legacy": True},
        "settings": {"shard_format": "golf", "eos": False} | settings,
        "selection": {
            "validation": "first",
            "heads": [settings.get("val_docs", val.get("documents"))],
            "sections": reader.get("txt_documents") == "section",
            "leaks": "unchecked",
        },
        "sources": [
            source | {"read": documents, "epochs": 1.0 if record.get("whole_corpus", True) else None}
        ],
    }
