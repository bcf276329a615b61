"""Finding the image files that annotations name, however the names are spelled.

A missing image is never replaced by another of the same name in some other folder.
"""
