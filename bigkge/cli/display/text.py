"""Text that any terminal can print."""

import sys


def escape_unencodable(text: str) -> str:
    """Replace the characters that standard output cannot encode with backslash escapes."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
