"""Job files: reading them, checking their steps, and writing a job file that repeats a run."""
