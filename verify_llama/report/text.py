"""Formatting that every form of a report shares."""

_ALLOWED_NONPRINTABLE = "\n\t\u00a0\u200c\u200d"


def format_ratio(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio:.2f}" if ratio < 100 else f"{ratio:,.0f}" if ratio < 1e5 else f"{ratio:.0e}".replace("+0", "")


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def escape_control_characters(text: str) -> str:
    """Text from a subject or a checkpoint must not control the terminal."""
    return "".join(c if c.isprintable() or c in _ALLOWED_NONPRINTABLE else ascii(c)[1:-1] for c in text)
