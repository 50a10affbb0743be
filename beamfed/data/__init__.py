"""Reads users' files into a client store, and draws cohorts from the store."""
