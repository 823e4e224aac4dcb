"""Which cases of a parametrised test `make test` runs. The others become `full`."""

from collections import defaultdict

import pytest

from tests.support import ROOT

CL_CASES = 1
"""The sample of a test's cases on backend "cl", each of which waits for the driver's compiler."""


def mark_unsampled(items):
    """The choice depends only on the cases' names, and so not on the order of the tests."""
    groups = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("full") and (size := _sample_size(item)) is not None:
            groups[item.nodeid.partition("[")[0], size].append(item)
    for (_, size), cases in groups.items():
        cases.sort(key=lambda item: item.nodeid)
        kept = {len(cases) * (2 * number + 1) // (2 * size) for number in range(size)}
        for position, item in enumerate(cases):
            if position not in kept:
                item.add_marker(pytest.mark.full)


def _sample_size(item):
    if item.path.is_relative_to(ROOT / "tests" / "release"):
        return None
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    on_cl = any(isinstance(value, str) and value == "cl" for value in values)
    if on_cl and item.get_closest_marker("full_on_cl"):
        return 0
    if marker := item.get_closest_marker("sample"):
        return marker.args[0]
    return CL_CASES if on_cl else None
