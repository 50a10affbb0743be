"""A view gives a cell the same value however often, and among whichever cells, it is read."""

from typing import get_args

import numpy as np
import pytest

from beamfed.data import by_rule
from beamfed.data.by_rule import Kind, Rule, View

CELLS = np.array(["1.5", "7", "2026-01-31", "phone", "", "none", "true", "1,5", "a " * 80], object)


@pytest.mark.parametrize("kind", get_args(Kind))
@pytest.mark.parametrize("decimal", [None, ","])
def test_remembered_cells_read_as_they_did_at_first(kind, decimal):
    by_rule._remembered.cache_clear()
    view = View(kind, Rule(decimal), holds_dates=False, as_written=False)
    first = view(CELLS)
    for chosen in ([3, 0, 0, 7], list(range(8)), [8, 1], []):
        again = view(CELLS[chosen])
        assert again.dtype == first.dtype
        np.testing.assert_array_equal(again, first[chosen])


def test_what_one_rule_remembers_does_not_reach_another():
    comma, point = (View("number", Rule(mark), False, False) for mark in ",.")
    cell = np.array(["1,500"], object)
    assert [view(cell)[0] for view in (comma, point, comma, point)] == [1.5, 1500, 1.5, 1500]
