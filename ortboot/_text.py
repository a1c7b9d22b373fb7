"""Text from the machine stays text: a file's name must not be able to command a terminal."""

CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
# Line separators, and what reorders the text around it: https://www.unicode.org/reports/tr9/
LAYOUT_MARKS = (*range(0x2028, 0x202F), *range(0x2066, 0x206A))
# How Python keeps the bytes of a name that are not UTF-8: https://peps.python.org/pep-0383/
UNDECODED_BYTES = range(0xDC80, 0xDD00)

ESCAPES = {
    **{code: f"\\x{code & 0xFF:02x}" for code in (*CONTROLS, *UNDECODED_BYTES)},
    **{code: f"\\u{code:04x}" for code in LAYOUT_MARKS},
}


def printable(line: str) -> str:
    return line.translate(ESCAPES)
