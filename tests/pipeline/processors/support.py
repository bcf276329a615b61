import torch

TILE = {"height": 112, "width": 112}
SMOL = {"size": {"longest_edge": 384}, "max_image_size": {"longest_edge": 128}}


def called(processor, images, **options):
    """The processor's own outputs for a batch with one picture in each sample."""
    return dict(processor([[image] for image in images], return_tensors="pt", **options))


def assert_agrees(batch, expected, processor):
    """The same fields, with each run of a picture's pixels good to 45 dB."""
    assert batch.keys() - {"image_id", "caption", "flipped", "source"} == expected.keys()
    for name, theirs in expected.items():
        ours = batch[name]
        if isinstance(theirs, list):
            assert ours == theirs
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        if name != "pixel_values":
            assert torch.equal(ours, theirs), name
            continue
        runs = (ours - theirs).flatten().tensor_split(max(ours.numel() // 30_000, 1))
        noise = max(run.square().mean() for run in runs) * max(processor.image_std) ** 2
        assert -10 * noise.log10() >= 45
