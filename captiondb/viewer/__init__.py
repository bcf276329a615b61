"""Looking at a dataset: the local page, and a notebook's grid.

It only reads, shows the pixels that a reader gives, and marks a damaged record without losing the
rest of the page. Only `server` and `routes` need the `view` extra.
"""
