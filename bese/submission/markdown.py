"""Put outside text into Markdown so that it stays text, on GitHub too."""

import re

from bese.display import escape_markdown


def as_paragraph(text: str) -> str:
    r"""Return `text` on one line that starts no heading, list or link.

    >>> print(as_paragraph("# Fake\n<b>"))
    \# Fake \<b\>
    """
    line = escape_markdown(" ".join(text.split()))
    line = re.sub(r"^(\d*)([-+.)])", r"\1\\\2", line)  # These would start a list.
    return escape_links(line.replace("#", "\\#"))


def escape_links(markdown: str) -> str:
    """Keep GitHub from making a link of an address, or a notification of an @name, in escaped text."""
    markdown = re.sub(r":(?=//)|(?<=www)\.", r"\\\g<0>", markdown, flags=re.IGNORECASE)
    return re.sub(r"@(?=\w)", "@&#8288;", markdown)  # A word joiner has no width.


def code_block(commands: str) -> str:
    """Return shell commands in a fence that nothing in them can close."""
    fence = "`" * max([3, *(len(marks) + 1 for marks in re.findall("`+", commands))])
    return f"{fence}sh\n{commands}\n{fence}"
