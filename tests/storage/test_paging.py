"""Huge pages are off only for the rest of a read that has stalled."""

from pathlib import Path

import numpy as np
import pytest

from moorage.storage import paging


def huge_pages_allowed():
    return "THP_enabled:\t1" in Path("/proc/self/status").read_text()


def test_a_stall_lasts_until_its_own_read_ends(monkeypatch):
    if not huge_pages_allowed():
        pytest.skip("needs transparent huge pages")
    piece = np.arange(9000, dtype=np.uint8)[3:]
    with pytest.raises(KeyboardInterrupt), paging.Pager() as pager:
        monkeypatch.setattr(paging, "_STALL_SECONDS", 60)
        pager.populate(piece)
        assert huge_pages_allowed()
        monkeypatch.setattr(paging, "_STALL_SECONDS", -1)
        pager.populate(piece)
        with paging.Pager() as other:
            other.populate(piece)
        assert not huge_pages_allowed()
        raise KeyboardInterrupt
    assert huge_pages_allowed()
    assert piece[:2].tolist() == [3, 4]
