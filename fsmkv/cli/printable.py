"""Makes other people's text safe for a terminal."""


def printable(text: str) -> str:
    """The text with control characters spelled out, so that no key or file name can drive the screen."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
