"""Bytes to pixels and back. Nothing here knows of records or torch.

`probe` and `encode` prove a file whole and choose how it is stored. `decode` gives a whole picture,
and `region` a resized window of it. Damage is always a `BadImage`, and never grey pixels.
"""
