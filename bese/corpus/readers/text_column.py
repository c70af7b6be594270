"""Find the text column of a table, whatever its format."""

from collections.abc import Sequence

from bese.corpus.readers.text_field import list_names
from bese.errors import InputError


class MissingColumn(InputError):
    """The table has no column of text under the name that was asked for."""


def matching_columns(names: Sequence[object], field: str) -> list[int]:
    """Return the columns named `field`, or else those that differ from it only in case and outer spaces."""
    exact = [index for index, name in enumerate(names) if str(name) == field]
    wanted = field.strip().casefold()
    return exact or [index for index, name in enumerate(names) if str(name).strip().casefold() == wanted]


def find_column(place: str, names: Sequence[object], field: str) -> int:
    matches = matching_columns(names, field)
    if len(matches) > 1:
        raise InputError(
            f'{place}: {len(matches)} columns are named "{field}"; the columns are {list_names(names)}. '
            "Rename all but one."
        )
    if not matches:
        raise column_error(place, names, field, "is missing")
    return matches[0]


def column_error(place: str, names: Sequence[object], field: str, cause: str) -> MissingColumn:
    return MissingColumn(
        f'{place}: the column "{field}" {cause}; the columns are {list_names(names)}. --text-field (in '
        "Python, read=bese.ReadOptions(text_field=...)) picks another."
    )
