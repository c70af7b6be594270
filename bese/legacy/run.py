"""Upgrade the run.json of versions 1 and 2, which knew of sidecars only through the score's label."""

from pathlib import PurePath
from typing import Any

from bese.formats.files import typed_field


def upgrade_run(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record with the fields of version 3. Version 1 has no `model` and no `probe`."""
    has_sidecars, recipe = "sidecar" in typed_field(record, "label", str), typed_field(record, "recipe", dict)
    if "init_from" in recipe:
        recipe = recipe | {"init_from": PurePath(str(recipe["init_from"])).name}
    # Version 1 knew CaseOps only from sidecars, so without them a model with its markers took text as it was.
    transform = "none" if record["version"] == 1 and not has_sidecars else None
    return record | {
        "recipe": recipe,
        "table_counts_bytes": not has_sidecars,
        "tokenizer_transform": transform,
    }
