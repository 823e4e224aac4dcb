"""The tuner's choices as JSON: for each device, for each product, a tile and the level it took."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from moorage.plugins import atomic_write

FORMAT = 1
LEVELS = ("none", "rapid", "normal", "exhaustive")
_LARGEST_FILE = 16 << 20


class Choice(NamedTuple):
    """The tile that was quickest for a product, and the level of tuning that found it."""

    tile: tuple[int, ...]
    level: str

    def covers(self, level: str) -> bool:
        return LEVELS.index(self.level) >= LEVELS.index(level)


def read(path: Path, device: str) -> dict[str, Choice]:
    """A missing file is empty. One that cannot be used is ignored, with a warning."""
    try:
        return _load(path).get(device, {})
    except (OSError, ValueError) as error:
        warnings.warn(f"Ignoring the tuning file {str(path)!r}: {error}", stacklevel=2)
        return {}


def merge(path: Path, device: str, choices: Mapping[str, Choice]) -> None:
    """Add to what the file holds now. One that cannot be understood is left as it is."""
    try:
        devices = _load(path)
        known = devices.setdefault(device, {})
        for product, choice in choices.items():
            if product not in known or choice.covers(known[product].level):
                known[product] = choice
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(_text(devices).encode())
    except (OSError, ValueError) as error:
        warnings.warn(f"The tuning was not saved in {str(path)!r}: {error}", stacklevel=2)


def _text(devices: Mapping[str, Mapping[str, Choice]]) -> str:
    plain = {
        device: {product: choice._asdict() for product, choice in choices.items()}
        for device, choices in devices.items()
    }
    return json.dumps({"format": FORMAT, "devices": plain}, indent=1, sort_keys=True) + "\n"


def _load(path: Path) -> dict[str, dict[str, Choice]]:
    if not path.exists():
        return {}
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"it is not a file of at most {_LARGEST_FILE >> 20} MiB.")
    if not (content := path.read_bytes()).strip():
        return {}
    try:
        return _devices(json.loads(content))
    except (KeyError, TypeError, AttributeError, RecursionError, json.JSONDecodeError):
        raise ValueError("it is damaged, or not a tuning file. Delete it to tune afresh.") from None


def _devices(document: Any) -> dict[str, dict[str, Choice]]:
    if document["format"] != FORMAT:
        raise ValueError(f"this version of Moorage reads only format {FORMAT}.")
    return {
        device: {product: _choice(entry) for product, entry in choices.items()}
        for device, choices in document["devices"].items()
    }


def _choice(entry: Any) -> Choice:
    if entry["level"] not in LEVELS:
        raise KeyError(entry["level"])
    return Choice(tuple(entry["tile"]), entry["level"])
