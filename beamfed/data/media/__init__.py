"""Finds files of pictures and sound, and decodes them into arrays."""
