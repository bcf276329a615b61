"""Several files and a manifest as one dataset."""
