"""Imports a PyTorch module as a model."""
