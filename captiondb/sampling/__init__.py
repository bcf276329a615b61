"""Which records, in what order."""
