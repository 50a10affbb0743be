"""Rounds as Beam pipelines, the driver that commits them, and the run directory."""
