"""Federated learning and analytics on Apache Beam."""
