"""Builds a store from the rows that `formats` reads."""
