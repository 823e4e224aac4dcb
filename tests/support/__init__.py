"""What the tests of several packages share."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def shared_file(name):
    """A public test file from `../shared/data`, or a skip where there is no `../shared` at all."""
    shared = ROOT.parent / "shared"
    if not shared.exists():
        pytest.skip(f"needs the public file ../shared/data/{name}")
    if not (path := shared / "data" / name).exists():
        pytest.fail(f"../shared is there, but lacks data/{name}", pytrace=False)
    return path


def require(present, what):
    """Skip for want of a driver or tool, except in CI, where that is a failure."""
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}", pytrace=False)
    pytest.skip(f"needs {what}", allow_module_level=True)


DIGITS = ROOT / "framework" / "moorage" / "cli" / "assets" / "digits.onnx"
