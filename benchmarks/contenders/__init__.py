"""One module per tool. `build(folder, job)` stores a workload once and returns a loader of it.

Every loader shuffles, applies the job's recipe, and gives uint8 images with a caption.
"""
