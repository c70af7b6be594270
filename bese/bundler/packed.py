"""The packed train_gpt.py: a minified program, compressed, in five lines that unpack and run it."""

import ast
import base64
import bz2
import functools
import re
import warnings

from bese.bundler.minify import minify, write_program
from bese.errors import InputError

SOURCE_NAME = "train_gpt_source.py"
PACKED_VERSION = 1
MAX_PROGRAM_BYTES = 1_000_000  # The trainer has about a fifth of this.
FIRST_LINE = re.compile(rb"# Packed by bese, format (\d{1,9})\. ")
# Triton and torch.compile read a function's source with `inspect`, which finds it in `linecache`.
BEFORE_PAYLOAD = f"""# Packed by bese, format {PACKED_VERSION}. {SOURCE_NAME} is the same program, readable.
import base64,bz2,linecache
_=bz2.decompress(base64.b85decode('""".encode()
AFTER_PAYLOAD = b"""')).decode()
linecache.cache['<train_gpt>']=len(_),None,_.splitlines(True),'<train_gpt>'
exec(compile(_,'<train_gpt>','exec'))
"""


def pack_script(source: bytes) -> bytes:
    """Return a file that does what `source` does."""
    program = _minify_source(source) + "\n"
    return BEFORE_PAYLOAD + base64.b85encode(bz2.compress(program.encode())) + AFTER_PAYLOAD


def is_packed(script: bytes) -> bool:
    """Return whether a script has the first line or the last line that bese packs a program with."""
    return FIRST_LINE.search(script) is not None or AFTER_PAYLOAD.splitlines()[-1] in script


def unpack_script(script: bytes) -> str:
    """Return the minified program that a packed script runs. Nothing is run."""
    header = FIRST_LINE.match(script)
    if header and int(header[1]) > PACKED_VERSION:
        raise InputError(f"it is packed in format {int(header[1])}, which a newer bese wrote. Upgrade bese.")
    script = script.replace(b"\r\n", b"\n")  # Git on Windows changes line ends.
    if not (script.startswith(BEFORE_PAYLOAD) and script.endswith(AFTER_PAYLOAD)):
        raise InputError("the lines that unpack it were changed. Pack it again.")
    payload = script[len(BEFORE_PAYLOAD) : -len(AFTER_PAYLOAD)]
    decompressor = bz2.BZ2Decompressor()
    try:
        program = decompressor.decompress(base64.b85decode(payload[:MAX_PROGRAM_BYTES]), MAX_PROGRAM_BYTES)
        text = program.decode()
    except (ValueError, OSError):
        raise InputError("its compressed text is damaged. Pack it again.") from None
    if max(len(payload), len(program)) >= MAX_PROGRAM_BYTES:
        raise InputError(f"it unpacks to {MAX_PROGRAM_BYTES:,} bytes or more. Pack a smaller program.")
    if not decompressor.eof or decompressor.unused_data:
        raise InputError("its compressed text is cut short or has more after its end. Pack it again.")
    return text


@functools.lru_cache(maxsize=8)
def is_source_of(source: bytes, script: bytes) -> bool:
    """Return whether the packed `script` runs the program that `source` shows. Neither is run."""
    program = unpack_script(script)
    if source.replace(b"\r\n", b"\n") == program.encode():
        return True
    expected = _minify_source(source)
    if program == expected + "\n":
        return True
    # Another version of Python spells some expressions differently, so this one writes the program again.
    try:
        with warnings.catch_warnings(action="ignore"):
            return write_program(ast.parse(program)) == expected
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _minify_source(source: bytes) -> str:
    if len(source) >= MAX_PROGRAM_BYTES:
        raise InputError(f"the source has {MAX_PROGRAM_BYTES:,} bytes or more. Pack a smaller program.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return minify(source.decode("utf-8-sig"))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"the source is not a Python program in UTF-8 ({error}). Mend it.") from None
