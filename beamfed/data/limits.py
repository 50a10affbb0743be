"""The most that a store takes. docs/data.md lists these."""

COLUMNS = 20_000
ROW_BYTES = 64 * 2**20
CLIENT_BYTES = 4 * 2**30
CLIENTS_IN_A_SPLIT = 100_000_000
DISTINCT_VALUES = 10_000  # counted for each column, and so the most classes
