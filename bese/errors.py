"""Define the project's exceptions and its warning. A message is escaped, and holds no secret."""

import numbers
import os
import re
import warnings
from collections.abc import Collection


class InputError(ValueError):
    """The input or the usage is bad. The message names the place, the cause and the remedy."""

    def __init__(self, message: object) -> None:
        super().__init__(visible(without_secrets(str(message))))


class AccountingError(RuntimeError):
    """Shards do not count their source's bytes, so a score on them cannot be trusted."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class BeseWarning(UserWarning):
    """The work was done, but not quite as the caller may expect."""


def visible(text: object) -> str:
    """Return `str(text)` with newlines, escape codes and other unprintable characters escaped."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))


def without_secrets(text: str) -> str:
    """Return the text without any URL's login or query, and with `~` for the home folder.

    A Path turns the `//` of a URL into `/`, and a typed password may hold `/` or `?`.

    >>> without_secrets("https://me:pass@host/c.jsonl?token=x: no such file")
    'https://host/c.jsonl: no such file'
    """
    login = r"[^/\s?]*@|[^/\s:\[]*:(?!:|\d+\b)[^\s@]*@(?:[^/\s?]*@)?"
    text = re.sub(rf"(\w\w://?)(?:{login})", r"\1", text)
    before_query = r"(?i:https?):/[^\s?#]*|\w:/[^\s?]*(?=\?\S*=)"  # Outside the web, ? may be a glob's.
    text = re.sub(rf"({before_query})[?#]\S*?(?=[:,.'\")]*(\s|$))", r"\1", text)
    home = os.path.expanduser("~").rstrip("/")  # noqa: PTH111 (Path.home may raise.)
    return re.sub(rf"(?<![\w/.~-]){re.escape(home)}(?![\w.-])", "~", text) if home else text


def warn(message: str) -> None:
    warnings.warn(visible(without_secrets(message)), BeseWarning, stacklevel=3)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"there is no {name} {value!r}. Choose from {', '.join(choices)}.")


def check_count(name: str, value: object, least: int = 0, most: int | None = None) -> None:
    """Raise unless `value` is None or a whole number in the range."""
    if value is None:
        return
    number = int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else least - 1
    if number < least or (most is not None and number > most):
        limits = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise InputError(f"{name} is {value!r}. Give a whole number {limits}.")
