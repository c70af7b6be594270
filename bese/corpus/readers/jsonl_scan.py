"""This strict JSON parser copies one field out of each line, and builds no objects.

It never reports an error. It stops at a line that is broken or unusual, and the caller gives that to orjson.
"""

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.intrinsics import bytes_between, copy_bytes, get, load_word, lowest_bit, put
from bpe_fast.jit import helper, kernel

QUOTE, BACKSLASH, NEWLINE, COMMA, COLON, BRACE, BRACKET = b'"\\\n,:{['
MINUS, PLUS, POINT, ZERO, LETTER_E, LETTER_U = b"-+.0eu"
TRUE, FALSE, NULL = (int.from_bytes(word, "little") for word in (b"true", b"false", b"null"))
FAILED = -1
OUTSIDE, IN_RECORD = 0b1, 0b11  # a stack of bits under a leading 1: 1 for an object, 0 for an array
LONGEST_NUMBER = 100  # With a two-digit exponent, such a number cannot overflow a double.

ESCAPES = np.zeros(256, np.int64)
ESCAPES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
HEX_DIGITS = np.full(256, -1, np.int64)
HEX_DIGITS[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


@kernel
def scan_lines(
    data: np.ndarray, at: int, stop: int, key: np.ndarray, out: Batch, count: int
) -> tuple[int, int]:
    """Append field `key` of each line from `at` on to the `count` texts in `out`. Return `at` and `count`.

    The scan stops before a line that it cannot parse or that ends after `stop`, and when `out.offsets` is
    full. `data` ends in a newline and padding, and `out.data` is at least as long.
    """
    while at < stop and count + 1 < len(out.offsets):
        line_end = _skip_space(data, at)
        if get(data, line_end) != NEWLINE:
            line_end, text_end = _scan_record(data, line_end, key, out.data, out.offsets[count])
            if line_end == FAILED or line_end >= stop:
                break
            count += 1
            out.offsets[count] = text_end
        at = line_end + 1
    return at, count


@kernel
def count_lines(data: np.ndarray) -> int:
    count = 0
    for at in range(len(data)):
        count += get(data, at) == NEWLINE
    return count


@helper
def _scan_record(data: np.ndarray, at: int, key: np.ndarray, out: np.ndarray, start: int) -> tuple[int, int]:
    """Return the place of the line's newline, and the end of the text that now begins at `out[start]`."""
    open_containers, text_end = OUTSIDE, FAILED
    while True:
        spare, wanted = max(start, text_end), False  # Other strings are decoded at `spare`, and overwritten.
        if open_containers != OUTSIDE and open_containers & 1:
            at, key_end = _copy_string(data, at, out, spare)
            if at == FAILED:
                return FAILED, FAILED
            wanted = open_containers == IN_RECORD and _equals(out, spare, key_end, key)
            at = _skip_space(data, at)
            if get(data, at) != COLON:
                return FAILED, FAILED
            at = _skip_space(data, at + 1)
        byte = get(data, at)
        if wanted or byte == QUOTE:
            at, end = _copy_string(data, at, out, start if wanted else spare)
            text_end = end if wanted else text_end
        elif byte in (BRACE, BRACKET) and open_containers < 1 << 60:
            at = _skip_space(data, at + 1)
            if get(data, at) != byte + 2:  # In ASCII, } is { plus 2, and ] is [ plus 2.
                open_containers = open_containers << 1 | (byte == BRACE)
                continue
            at += 1
        else:
            at = _skip_scalar(data, at)
        if at == FAILED:
            return FAILED, FAILED
        at = _skip_space(data, at)
        while open_containers != OUTSIDE and get(data, at) == (BRACE if open_containers & 1 else BRACKET) + 2:
            open_containers >>= 1
            at = _skip_space(data, at + 1)
        if open_containers == OUTSIDE:
            return (at if get(data, at) == NEWLINE and text_end != FAILED else FAILED), text_end
        if get(data, at) != COMMA:
            return FAILED, FAILED
        at = _skip_space(data, at + 1)


@helper
def _copy_string(data: np.ndarray, at: int, out: np.ndarray, end: int) -> tuple[int, int]:
    """Decode the string whose quote is at `at` to `out[end:]`. Return the new `at` and `end`."""
    if get(data, at) != QUOTE:
        return FAILED, end
    at += 1
    while True:
        copy_bytes(out, end, data, at, 64)
        marks = bytes_between(data, at, QUOTE, QUOTE) | bytes_between(data, at, BACKSLASH, BACKSLASH)
        marks |= bytes_between(data, at, 0, 0x1F)
        if marks == 0:
            at, end = at + 64, end + 64
            continue
        at, end = at + lowest_bit(marks), end + lowest_bit(marks)
        while get(data, at) == BACKSLASH:
            escaped = ESCAPES[get(data, at + 1)]
            if escaped:
                put(out, end, escaped)
                at, end = at + 2, end + 1
                continue
            code = _escaped_unit(data, at)
            low = _escaped_unit(data, at + 6) if 0xD800 <= code < 0xDC00 else FAILED
            if 0xDC00 <= low < 0xE000:
                at, code = at + 6, 0x10000 + ((code & 0x3FF) << 10) + (low & 0x3FF)
            if code < 0 or 0xD800 <= code < 0xE000:
                return FAILED, end
            at, end = at + 6, _put_utf8(out, end, code)
        if get(data, at) == QUOTE:
            return at + 1, end
        if get(data, at) < 0x20:
            return FAILED, end


@helper
def _escaped_unit(data: np.ndarray, at: int) -> int:
    """Return the number in a `\\uXXXX`, or a negative one."""
    code = 0 if get(data, at) == BACKSLASH and get(data, at + 1) == LETTER_U else FAILED
    for place in range(at + 2, at + 6):
        code = code << 4 | HEX_DIGITS[get(data, place)]
    return code


@helper
def _put_utf8(out: np.ndarray, end: int, code: int) -> int:
    """Write a code point as a lead byte and `more` continuation bytes. Return the new end."""
    more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    put(out, end, (0xFF80 >> more if more else 0) | code >> 6 * more)
    for step in range(1, more + 1):
        put(out, end + step, 0x80 | (code >> 6 * (more - step)) & 0x3F)
    return end + more + 1


@helper
def _skip_scalar(data: np.ndarray, start: int) -> int:
    """Return the place after the number, `true`, `false` or `null` at `start`."""
    word = load_word(data, start)
    if word & 0xFFFFFFFF in (TRUE, NULL):
        return start + 4
    if word & 0xFFFFFFFFFF == FALSE:
        return start + 5
    at = start + (get(data, start) == MINUS)
    at = at + 1 if get(data, at) == ZERO else _skip_digits(data, at)
    if at != FAILED and get(data, at) == POINT:
        at = _skip_digits(data, at + 1)
    if at != FAILED and get(data, at) | 0x20 == LETTER_E:
        exponent = at + 1 + (get(data, at + 1) in (PLUS, MINUS))
        at = _skip_digits(data, exponent)
        at = at if at <= exponent + 2 else FAILED
    return at if at <= start + LONGEST_NUMBER else FAILED


@helper
def _skip_digits(data: np.ndarray, start: int) -> int:
    at = start
    while ZERO <= get(data, at) <= ZERO + 9:
        at += 1
    return at if at > start else FAILED


@helper
def _skip_space(data: np.ndarray, at: int) -> int:
    while get(data, at) in (0x20, 0x09, 0x0D):
        at += 1
    return at


@helper
def _equals(data: np.ndarray, start: int, stop: int, key: np.ndarray) -> bool:
    same = stop - start == len(key)
    for step in range(len(key) if same else 0):
        same &= get(data, start + step) == get(key, step)
    return same
