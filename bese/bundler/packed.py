"""Write and read the packed train_gpt.py: a compressed program in a few lines that unpack and run it."""

import ast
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
# The compressed bytes are written as ASCII, so that the file is valid text. Base 85 would add 25% to their
# size. Base 122 adds 16%: it uses every character but ESC and those that a string literal cannot hold.
DIGITS = bytes(range(128)).translate(None, b"\0\n\r\33'\\")
BLOCK_BYTES, BLOCK_DIGITS = 32, 37
BEFORE_PAYLOAD = f"""# Packed by bese, format {PACKED_VERSION}. {SOURCE_NAME} is the same program, readable.
import bz2,linecache
_=b'""".encode()
# Triton and torch.compile read a function's source with `inspect`, which finds it in `linecache`.
AFTER_PAYLOAD = (
    rb"""'
D=bytes(range(128)).translate(None,b"\0\n\r\33'\\")
_=bz2.decompress(b''.join(sum(D.index(c)*122**i for i,c in enumerate(_[j:j+37])).to_bytes(32)"""
    rb"""for j in range(0,len(_),37))).decode()
linecache.cache['<train_gpt>']=len(_),None,_.splitlines(True),'<train_gpt>'
exec(compile(_,'<train_gpt>','exec'))
"""
)


def pack_script(source: bytes) -> bytes:
    """Return a file that does what `source` does."""
    program = _minify_source(source) + "\n"
    return BEFORE_PAYLOAD + _to_digits(bz2.compress(program.encode())) + AFTER_PAYLOAD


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
    too_large = InputError(f"it unpacks to {MAX_PROGRAM_BYTES:,} bytes or more. Pack a smaller program.")
    if len(payload) >= MAX_PROGRAM_BYTES:
        raise too_large
    decompressor = bz2.BZ2Decompressor()
    try:
        program = decompressor.decompress(_from_digits(payload), max_length=MAX_PROGRAM_BYTES)
    except (ValueError, OverflowError, OSError):
        program = b""
    if len(program) >= MAX_PROGRAM_BYTES:
        raise too_large
    # Only the zeros that fill the last block may follow, because a second stream would be run as well.
    if not decompressor.eof or any(decompressor.unused_data):
        raise InputError("its compressed text is damaged. Pack it again.")
    return program.decode(errors="replace")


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


def _to_digits(content: bytes) -> bytes:
    """Write each block of bytes as one number, with its lowest digit first."""
    digits = bytearray()
    for start in range(0, len(content), BLOCK_BYTES):
        number = int.from_bytes(content[start : start + BLOCK_BYTES].ljust(BLOCK_BYTES, b"\0"))
        for _ in range(BLOCK_DIGITS):
            number, digit = divmod(number, len(DIGITS))
            digits.append(DIGITS[digit])
    return bytes(digits)


def _from_digits(digits: bytes) -> bytes:
    content = bytearray()
    for start in range(0, len(digits), BLOCK_DIGITS):
        number = 0
        for digit in reversed(digits[start : start + BLOCK_DIGITS]):
            number = number * len(DIGITS) + DIGITS.index(digit)
        content += number.to_bytes(BLOCK_BYTES)
    return bytes(content)
