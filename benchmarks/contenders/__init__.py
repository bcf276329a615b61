"""One module per tool. `build(folder, raw)` stores a workload once and returns a loader of it.

Every loader shuffles, applies RandomResizedCrop and a flip, and gives uint8 images with a caption.
"""
