"""Showing text that came from a file or a plugin."""


def printable(line: str) -> str:
    """The line with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
