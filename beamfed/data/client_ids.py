"""Client ids that are made from several columns, such as `A/1` for hospital A and ward 1.

Within a cell, `%` and `/` are escaped as in a URL, so different cells never give the same id.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

_ESCAPES = (("%", "%25"), ("/", "%2F"))


def join(columns: Sequence[pa.Array]) -> pa.Array:
    """Joins the columns' cells into one id for each row. A single column is returned as it is."""
    if len(columns) == 1:
        return columns[0]
    for plain, escaped in _ESCAPES:
        columns = [pc.replace_substring(cells, plain, escaped) for cells in columns]
    return pc.binary_join_element_wise(*columns, "/", null_handling="replace")


def complete(ids: pa.Array) -> pa.Array:
    """Returns the joined ids, with null in place of each id that has an empty cell."""
    nulls = pa.nulls(len(ids), ids.type)  # with a scalar, pyarrow before 24 garbles a slice of text
    return pc.if_else(pc.match_substring_regex(ids, "(^|/)(/|$)"), nulls, ids)


def split(ids: pa.Array, count: int) -> list[pa.Array]:
    """Undoes `join`. Returns no columns if some id does not have exactly `count` cells."""
    if count == 1:
        return [ids]
    cells = pc.split_pattern(ids, "/")
    if pc.not_equal(pc.list_value_length(cells), count).true_count:
        return []
    columns = [pc.list_element(cells, place) for place in range(count)]
    for plain, escaped in reversed(_ESCAPES):
        columns = [pc.replace_substring(column, escaped, plain) for column in columns]
    return columns
