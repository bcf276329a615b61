"""From a record and random numbers to a sample: crops, flips, pixel steps, captions and tokens.

A `Recipe` holds the settings, `plan_batch` makes a `BatchPlan` of it, and a `Renderer` draws that.
Each view and each step takes its own random numbers from the sample's key, so adding one changes no
other. Nothing here imports torch.
"""
