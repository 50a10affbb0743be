"""A run's folder: its manifest, history and states, and who may write to them."""
