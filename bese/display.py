"""Show outside text and tables, so that no token or file name is taken for markup or an escape code."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from bese.errors import visible

NUMBER = re.compile(r"[-+]?[\d,.]+%?|-")


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def is_numeric(self, column: int) -> bool:
        return all(NUMBER.fullmatch(row[column]) for row in self.rows)

    def to_text(self) -> str:
        from rich.cells import cell_len

        lines = [[visible(cell) for cell in line] for line in (self.header, *self.rows)]
        columns = []
        for column, cells in enumerate(zip(*lines, strict=True)):
            width, right = max(map(cell_len, cells)), self.is_numeric(column)  # Numbers align to the right.
            paddings = (" " * (width - cell_len(cell)) for cell in cells)
            columns.append(
                [pad + cell if right else cell + pad for cell, pad in zip(cells, paddings, strict=True)]
            )
        return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))

    def to_markdown(self) -> str:
        rule = ["---:" if self.is_numeric(column) else "---" for column in range(len(self.header))]
        lines = [self.header, rule, *([escape_markdown(cell) for cell in row] for row in self.rows)]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def quoted(text: str) -> str:
    return f'"{visible(text)}"'


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", visible(text))


def number(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
