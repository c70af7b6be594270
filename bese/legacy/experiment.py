"""Upgrade the experiment.json of version 1, which had no arms and named no baseline."""

from pathlib import PurePath
from typing import Any

from bese.formats.files import typed_field


def upgrade_plan(record: dict[str, Any]) -> dict[str, Any]:
    recipes = {}
    for key in record:
        if key.startswith("recipe"):  # "recipe", or as in "recipe for record-small"
            recipe = typed_field(record, key, dict)
            if "init_from" in recipe:
                recipe["init_from"] = PurePath(str(recipe["init_from"])).name
            recipes[key.partition(" for ")[2]] = recipe
    if digest := recipes.get("", {}).get("model_file_sha256"):  # It was stored once, for all presets.
        recipes = {preset: recipe | {"model_file_sha256": digest} for preset, recipe in recipes.items()}
    return {"recipes": {"base": recipes}}
