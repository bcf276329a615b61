"""`make bench-gpu`: loaders and models on a GPU, and on 1 to 16 cores."""
