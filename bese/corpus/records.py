"""Taking the text out of one parsed JSON record."""

from typing import Any

JSON_TYPES = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
KEYS_SHOWN = 12


def text_of(record: Any, field: str) -> bytes:
    """Raises ValueError with the cause and the remedy."""
    if not isinstance(record, dict):
        remedy = " If the whole file is one array, pass --format json." if isinstance(record, list) else ""
        raise ValueError(f"the record is {_kind(record)}, not an object.{remedy}")
    if not isinstance(record.get(field), str):
        found = f"is {_kind(record[field])}, not a string" if field in record else "is missing"
        raise ValueError(
            f'"{field}" {found}; the keys are {list_names(list(record))}. --text-field picks another.'
        )
    try:
        return record[field].encode()
    except UnicodeEncodeError:
        raise ValueError("the text has a lone surrogate, which is no Unicode.") from None


def list_names(names: list[str]) -> str:
    shown = ", ".join(f"{name[:40]!r}" for name in names[:KEYS_SHOWN]) or "none"
    return shown + (", ..." if len(names) > KEYS_SHOWN else "")


def _kind(value: Any) -> str:
    return JSON_TYPES.get(type(value), "a number")
