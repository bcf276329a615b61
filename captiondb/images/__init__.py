"""Bytes to pixels and back. Nothing here knows of files, records or torch."""
