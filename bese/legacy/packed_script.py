"""Read a script of packed format 1: a program with its names shortened, under bzip2, in base 122."""

HEAD = b"""# Packed by bese, format 1. train_gpt_source.py is the same program, readable.
import bz2,linecache
_=b'"""
TAIL = (
    rb"""'
D=bytes(range(128)).translate(None,b"\0\n\r\33'\\")
_=bz2.decompress(b''.join(sum(D.index(c)*122**i for i,c in enumerate(_[j:j+37])).to_bytes(32)"""
    rb"""for j in range(0,len(_),37))).decode()
linecache.cache['<train_gpt>']=len(_),None,_.splitlines(True),'<train_gpt>'
exec(compile(_,'<train_gpt>','exec'))
"""
)
DIGITS = bytes(range(128)).translate(None, b"\0\n\r\33'\\")


def decode_base122(digits: bytes) -> bytes:
    """Return 32 bytes for each block of 37 digits, whose lowest digit comes first."""
    blocks = (digits[start : start + 37] for start in range(0, len(digits), 37))
    numbers = (sum(DIGITS.index(digit) * 122**place for place, digit in enumerate(block)) for block in blocks)
    return b"".join(number.to_bytes(32) for number in numbers)
