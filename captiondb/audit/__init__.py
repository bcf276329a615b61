"""Checking and measuring a dataset: `verify`, salvage, statistics and duplicates.

Nothing here changes the dataset. A damaged record is listed, and the work goes on past it.
"""
