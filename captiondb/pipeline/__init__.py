"""From a record and random numbers to a sample: crops, flips, pixel steps, captions and tokens.

A `Recipe` holds the settings, and `Samples` applies them to a batch. Each view and each step draws
its own random numbers from the sample's key, so adding one changes no other. Nothing here imports
torch.
"""
