"""Changes to a finished store: appending rows, and forgetting clients."""
