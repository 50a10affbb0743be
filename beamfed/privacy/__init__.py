"""User-level differential privacy: noise, sampling and accounting."""
