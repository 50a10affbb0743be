"""The things that a user asks for: `train`, `run`, `evaluate`, `predict`, `analyze` and more."""
