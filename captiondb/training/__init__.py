"""Feeding a model: datasets, the batch schedule and loaders."""
