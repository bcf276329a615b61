"""Feeding a model: `CaptionDataset`, `Loader`, `Mix` and `to_tensorflow`.

Batches depend only on the data, the settings, the seed and the epoch. Workers, threads and restarts
do not change them, and a checkpoint is the epoch and a count of samples.

A batch's way: `schedule` (with `batching`) names its indices, `workers` (threads) or `processes`
has `samples` make it, `collate` stacks them, and `delivery` takes them to the device.
"""
