"""Columns' names in an option's text. In double quotes, one may hold anything; `""` is a quote."""

import re

_QUOTED = r'"(?:[^"]|"")*"'


def split(text: str, separator: str, most: int = -1) -> list[str]:
    """As `str.split`, but not within the quotes around a name, which stay."""
    pieces = [""]
    for token in re.findall(rf"(?:^|(?<=[,:=]))\s*{_QUOTED}(?=\s*(?:[,:=]|$))|.", text, re.DOTALL):
        if token == separator and len(pieces) != most + 1:
            pieces.append("")
        else:
            pieces[-1] += token
    return pieces


def unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].replace('""', '"') if re.fullmatch(_QUOTED, text) else text


def listed(text: str) -> list[str]:
    """Names separated by commas."""
    return [unquoted(name) for name in split(text, ",")] if text else []
