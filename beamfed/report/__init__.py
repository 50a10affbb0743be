"""Writes one self-contained HTML page about some runs, or about a study."""
