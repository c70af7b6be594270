"""Write and read the packed train_gpt.py: a compressed program in a few lines that unpack and run it.

Packing blanks the comments and docstrings, and changes nothing else. Every statement keeps its line, so a
traceback points into the readable source.
"""

import ast
import base64
import bz2
import functools
import importlib.util
import io
import re
import tokenize
import warnings

from bese.errors import InputError
from bese.legacy import packed_script as format1

SOURCE_NAME = "train_gpt_source.py"
PACKED_VERSION = 2
MAX_PROGRAM_BYTES = 1_000_000  # The trainer has about a fifth of this.
FIRST_LINE = re.compile(rb"# Packed by bese, format (\d{1,9})\. ")
HEAD = f"""# Packed by bese, format {PACKED_VERSION}. {SOURCE_NAME} is the same program, readable.
import base64,bz2,linecache
_=bz2.decompress(base64.b85decode('""".encode()
# Triton and torch.compile read a function's source with `inspect`, which finds it in `linecache`.
TAIL = f"""')).decode()
linecache.cache[__file__]=linecache.cache['<{SOURCE_NAME}>']=0,None,[s+'\\n'for s in _.split('\\n')],__file__
exec(compile(_,'<{SOURCE_NAME}>','exec'))
""".encode()
READS_DOCSTRINGS = re.compile(r"\b(__doc__|getdoc|doctest|pydoc)\b")
NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError, tokenize.TokenError)


def pack_script(source: bytes) -> bytes:
    """Return a file that does what `source` does."""
    return HEAD + base64.b85encode(bz2.compress(strip_source(source).encode())) + TAIL


def strip_source(source: bytes) -> str:
    r"""Return the program without its comments and, unless it reads them, with empty docstrings.

    >>> strip_source(b"def double(x):\n    'Return 2x.'\n    return 2 * x  # twice\n")
    "def double(x):\n    ''\n    return 2 * x\n"
    """
    if len(source) >= MAX_PROGRAM_BYTES:
        raise InputError(f"the source has {MAX_PROGRAM_BYTES:,} bytes or more. Pack a smaller program.")
    try:
        # Under another declared encoding, a reader would see one program and Python another.
        if tokenize.detect_encoding(io.BytesIO(source).readline)[0] not in ("utf-8", "utf-8-sig"):
            raise ValueError("it declares another encoding")
        program = importlib.util.decode_source(source)
        _parse(program)
        program = _drop_comments(program)
        return program if READS_DOCSTRINGS.search(program) else _blank_docstrings(program)
    except NOT_PYTHON as error:
        raise InputError(f"the source is not a Python program in UTF-8 ({error}). Mend it.") from None


def is_packed(script: bytes) -> bool:
    """Return whether a script has the first line or the last line that bese packs a program with."""
    last_lines = (tail.splitlines()[-1] for tail in (TAIL, format1.TAIL))
    return FIRST_LINE.search(script) is not None or any(line in script for line in last_lines)


def packed_version(script: bytes) -> int:
    header = FIRST_LINE.match(script)
    return int(header[1]) if header else PACKED_VERSION


def unpack_script(script: bytes) -> str:
    """Return the program that a packed script runs. Nothing is run."""
    version = packed_version(script)
    if version > PACKED_VERSION:
        raise InputError(f"it is packed in format {version}, which a newer bese wrote. Upgrade bese.")
    head, tail = (format1.HEAD, format1.TAIL) if version == 1 else (HEAD, TAIL)
    script = script.replace(b"\r\n", b"\n")  # Git on Windows changes line ends.
    if not (script.startswith(head) and script.endswith(tail)):
        raise InputError("the lines that unpack it were changed. Pack it again.")
    digits = script[len(head) : -len(tail)]
    too_large = InputError(f"it unpacks to {MAX_PROGRAM_BYTES:,} bytes or more. Pack a smaller program.")
    if len(digits) >= MAX_PROGRAM_BYTES:
        raise too_large
    decompressor = bz2.BZ2Decompressor()
    try:
        compressed = format1.decode_base122(digits) if version == 1 else base64.b85decode(digits)
        program = decompressor.decompress(compressed, max_length=MAX_PROGRAM_BYTES)
    except (ValueError, OverflowError, OSError):
        program = b""
    if len(program) >= MAX_PROGRAM_BYTES:
        raise too_large
    # Only zeros may follow, because a second stream would be run as well.
    if not decompressor.eof or any(decompressor.unused_data):
        raise InputError("its compressed text is damaged. Pack it again.")
    return program.decode(errors="replace")


@functools.lru_cache(maxsize=8)
def is_source_of(source: bytes, script: bytes) -> bool:
    """Return whether the packed `script` runs the program that `source` shows. Neither is run."""
    program, shown = unpack_script(script), strip_source(source)
    try:
        return program == shown or _describe(program) == _describe(shown)
    except NOT_PYTHON:
        return False


def _parse(program: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(program)


def _find_docstrings(tree: ast.Module) -> list[ast.Constant]:
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            match node.body:
                case [ast.Expr(value=ast.Constant(value=str()) as docstring), *_]:
                    found.append(docstring)
    return found


def _drop_comments(program: str) -> str:
    lines = program.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(program).readline):
        if token.type == tokenize.COMMENT:
            row = token.start[0] - 1
            lines[row] = lines[row].removesuffix(token.string).rstrip(" \t")
    return "\n".join(lines)


def _blank_docstrings(program: str) -> str:
    lines = program.encode().split(b"\n")  # The tree counts columns in bytes.
    for node in _find_docstrings(_parse(program)):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        blank = b"'''" + b"\n" * (last - first) + b"'''" if last > first else b"''"
        joined = lines[first][: node.col_offset] + blank + lines[last][node.end_col_offset :]
        lines[first : last + 1] = joined.split(b"\n")
    return b"\n".join(lines).decode()


def _describe(program: str) -> str:
    """Return the syntax tree as text, which is the same whatever the layout and the unread docstrings."""
    tree = _parse(program)
    for docstring in [] if READS_DOCSTRINGS.search(program) else _find_docstrings(tree):
        docstring.value = ""
    return ast.dump(tree)
