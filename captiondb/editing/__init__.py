"""New datasets from old ones, and new captions."""
