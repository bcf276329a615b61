"""Looking at a dataset: the local page, and a notebook's grid."""
