"""Packing on a Ray cluster."""
