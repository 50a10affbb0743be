"""Studies, which compare federated runs with pooling the data and with training alone."""
