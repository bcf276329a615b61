"""From a record and random numbers to a sample. Nothing here imports torch."""
