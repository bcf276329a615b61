"""`image_processor=` with the rest of a dataset, and with each kind of loader."""

import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import captiondb
from captiondb import CaptionDataset, LmdbReader, Loader
from captiondb.errors import Mismatch, UsageError
from tests.pipeline.processors.support import SMOL, TILE, assert_agrees, called
from tests.support import picture

pytestmark = pytest.mark.integration

KINDS = {
    "concatenated": ("Qwen2VL", {"max_pixels": 200**2}),
    "padded": ("SmolVLM", SMOL | {"return_row_col_info": True}),
    "sometimes one tile": ("GotOcr2", {"size": TILE, "crop_to_patches": True}),
    "stacked": ("CLIP", {}),
    "not compiled": ("Pixtral", {"size": {"longest_edge": 128}}),
    "a setting that is not compiled": ("Llava", {"do_pad": True}),
}


def build(transformers, kind):
    name, settings = KINDS[kind]
    return getattr(transformers, f"{name}ImageProcessor")(**settings)


@pytest.fixture(params=KINDS)
def processor(transformers, request):
    return build(transformers, request.param)


@pytest.fixture
def qwen(transformers):
    return build(transformers, "concatenated")


@pytest.fixture
def few(photographs):
    """A landscape, a portrait, a square and a sliver."""
    reader, images = photographs
    rows = [0, 5, 6, 8]
    return reader.select(rows), [images[row] for row in rows]


def test_every_loader_gives_the_processors_batch(processor, few):
    reader, images = few
    dataset, expected = CaptionDataset(reader, image_processor=processor), called(processor, images)
    loaders = [
        Loader(dataset, 4, num_workers=0),
        Loader(dataset, 4, num_workers=1),
        Loader(dataset, 4, num_workers=1, collate_fn=dataset.collate),
        DataLoader(dataset, 4, num_workers=1),
        DataLoader(dataset, batch_sampler=dataset.batch_sampler(4)),
        [dataset.collate([dict(dataset[row]) for row in range(4)])],
    ]
    for (batch,) in loaders:
        assert type(batch) is dict
        assert batch["image_id"].tolist() == [0, 5, 6, 8]
        assert_agrees(batch, expected, processor)


def test_a_sample_has_no_batch_axis(transformers, qwen, few):
    reader, images = few
    clip = transformers.CLIPImageProcessor()
    assert CaptionDataset(reader, image_processor=clip)[1]["pixel_values"].shape == (3, 224, 224)
    sample, expected = CaptionDataset(reader, image_processor=qwen)[1], called(qwen, images[1:2])
    assert sample["pixel_values"].shape == expected["pixel_values"].shape
    assert torch.equal(sample["image_grid_thw"], expected["image_grid_thw"][0])


@pytest.mark.parametrize("kind", ["concatenated", "padded", "not compiled"])
def test_dtype_rounds_the_pixels_and_changes_nothing_else(transformers, kind, few):
    dataset = CaptionDataset(few[0], image_processor=build(transformers, kind))
    (wide,) = Loader(dataset, 4, num_workers=0)
    for options in (
        {"dtype": torch.bfloat16},
        {"dtype": torch.float64, "device": "cpu"},
        {"dtype": torch.float16, "collate_fn": dataset.collate},
        {"dtype": torch.float16, "output": "numpy"},
    ):
        (batch,) = Loader(dataset, 4, num_workers=0, **options)
        expected = wide | {"pixel_values": wide["pixel_values"].to(options["dtype"])}
        for name in (name for name in wide if torch.is_tensor(wide[name])):
            assert isinstance(batch[name], np.ndarray) == ("output" in options)
            torch.testing.assert_close(torch.as_tensor(batch[name]), expected[name], rtol=0, atol=0)


def test_a_gpu_gets_the_same_batch(gpu, processor, few):
    dataset = CaptionDataset(few[0], image_processor=processor)
    (expected,), (batch,) = (
        Loader(dataset, 4, num_workers=1, device=device, dtype=torch.bfloat16)
        for device in (None, gpu)
    )
    for name in (name for name in expected if torch.is_tensor(expected[name])):
        torch.testing.assert_close(batch[name], expected[name].to(gpu), rtol=0, atol=0)


def test_padding_is_zero_in_reused_memory_and_kept_batches_stay(transformers, photographs):
    reader, images = photographs
    processor = build(transformers, "padded")
    dataset = CaptionDataset(reader.select([6, 6, 6, 8] * 4), image_processor=processor)
    for number, batch in enumerate(Loader(dataset, 2, num_workers=1)):
        if number == 1:
            kept = batch
    for one in (kept, batch):
        assert_agrees(one, called(processor, [images[6], images[8]]), processor)


def test_the_processor_follows_flip_and_augment(processor, few):
    steps = [captiondb.ColorJitter(0.5, 0.5), captiondb.GaussianBlur((1, 3), 0.5)]
    settings = {"flip": 0.5, "augment": steps}
    plain = CaptionDataset(few[0], **settings)
    dataset = CaptionDataset(few[0], image_processor=processor, **settings)
    for one in (plain, dataset):
        one.set_epoch(3)
    images = [Image.fromarray(sample["image"].permute(1, 2, 0).numpy()) for sample in plain]
    (batch,) = Loader(dataset, 4, num_workers=0)
    assert_agrees(batch, called(processor, images), processor)
    assert batch["caption"] == [sample["caption"] for sample in plain]


def test_a_mix_of_views_has_each_records_picture(qwen, photographs):
    reader, images = photographs
    mix = captiondb.Mix([reader[2:5], reader.filter(lambda r: r.image_id > 4)], [1, 1])
    for batch in Loader(CaptionDataset(mix, image_processor=qwen), 5):
        assert_agrees(batch, called(qwen, [images[n] for n in batch["image_id"]]), qwen)


def test_a_tokenizer_all_captions_and_process_go_with_it(qwen, few):
    def longer(sample, rng):
        return sample | {"caption": [text + "!" for text in sample["caption"]]}

    text = {"tokenizer": lambda text: list(text.encode()), "pad_id": 0, "padding": "longest"}
    dataset = CaptionDataset(few[0], image_processor=qwen, caption="all", process=longer, **text)
    for (batch,) in (DataLoader(dataset, 4), Loader(dataset, 4, num_workers=0)):
        assert bytes(batch.pop("input_ids")[1][0].tolist()) == b"left 5!"
        del batch["attention_mask"]
        assert_agrees(batch, called(qwen, few[1]), qwen)


def test_a_checkpoint_resumes_with_either_backend_and_no_other_size(transformers, qwen, small_file):
    def loader(processor):
        dataset = CaptionDataset(LmdbReader(small_file), image_processor=processor, flip=0.5)
        return Loader(dataset, 25)

    first = loader(qwen)
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    resumed = loader(transformers.Qwen2VLImageProcessorPil(max_pixels=200**2))
    resumed.load_state_dict(state)
    (batch,), (expected,) = resumed, batches
    assert torch.equal(batch["pixel_values"], expected["pixel_values"])
    for other in (transformers.Qwen2VLImageProcessor(), None):
        with pytest.raises(Mismatch, match=r"image_processor was .Qwen2VL\(size="):
            loader(other).load_state_dict(state)


def test_a_pickled_dataset_gives_the_same_sample(processor, few):
    dataset = CaptionDataset(few[0], image_processor=processor)
    twin = pickle.loads(pickle.dumps(dataset))
    assert torch.equal(twin[0]["pixel_values"], dataset[0]["pixel_values"])


def test_a_whole_processor_gives_what_it_gives_the_model(transformers, few):
    from tokenizers import Tokenizer, models

    names = "start_image_token", "end_image_token", "context_image_token", "video_token"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()),
        extra_special_tokens={name: f"<{name}>" for name in names},
    )
    untiled = transformers.GotOcr2ImageProcessor(size=TILE)
    whole = transformers.InternVLProcessor(
        untiled, tokenizer, transformers.InternVLVideoProcessor()
    )
    (batch,) = Loader(CaptionDataset(few[0], image_processor=whole), 4)
    expected = whole(images=few[1], text=[whole.image_token] * 4)["pixel_values"]
    assert batch.pop("num_patches").sum() == len(expected) > 4
    assert_agrees(batch, {"pixel_values": torch.as_tensor(np.stack(expected))}, untiled)


@pytest.mark.parametrize(
    "change",
    [
        lambda outputs: outputs["pixel_values"].roll(1, 0),
        lambda outputs: outputs["pixel_values"] + 0.05,
        lambda outputs: outputs["pixel_values"].half(),
    ],
    ids=["order", "levels", "type"],
)
def test_a_release_that_differs_is_called_itself(qwen, few, change, monkeypatch, logs):
    original = type(qwen).preprocess

    def preprocess(self, images, **options):
        outputs = original(self, images, **options)
        return dict(outputs) | {"pixel_values": change(outputs)}

    monkeypatch.setattr(type(qwen), "preprocess", preprocess)
    (batch,) = Loader(CaptionDataset(few[0], image_processor=qwen), 4, num_workers=0)
    assert torch.equal(batch["pixel_values"], called(qwen, few[1])["pixel_values"])
    assert "differs from its compiled form on the probe pictures" in logs[0]


def test_a_subclass_is_called_itself_in_worker_processes(transformers, few):
    class CLIPImageProcessor(transformers.CLIPImageProcessor):
        def preprocess(self, images, **options):
            outputs = super().preprocess(images, **options)
            outputs["pixel_values"] += torch.utils.data.get_worker_info() is not None
            return outputs

    processor = CLIPImageProcessor()
    (batch,) = Loader(CaptionDataset(few[0], image_processor=processor), 4, num_workers=1)
    assert torch.equal(batch["pixel_values"], called(processor, few[1])["pixel_values"] + 1)


def test_a_processor_that_refuses_the_probes_serves_the_sizes_that_it_takes(transformers, few):
    processor = transformers.Qwen2VLImageProcessor(do_resize=False)
    (batch,) = DataLoader(CaptionDataset(few[0].select([2, 2]), image_processor=processor), 2)
    assert_agrees(batch, called(processor, [few[1][2]] * 2), processor)


@pytest.mark.parametrize("name", ["Aria", "Detr", "Idefics", "Llama4", "Mllama"])
def test_processors_with_odd_outputs_give_their_own_batches(transformers, few, name):
    processor = getattr(transformers, f"{name}ImageProcessor")()
    (batch,) = DataLoader(CaptionDataset(few[0][:2], image_processor=processor), 2)
    if name == "Idefics":  # It returns a bare tensor.
        expected = {"pixel_values": processor(few[1][:2], return_tensors="pt")}
    else:
        expected = called(processor, few[1][:2])
    del batch["image_id"], batch["caption"]
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_a_processor_that_makes_whole_batches_needs_its_pictures_untouched(transformers, few):
    processor = transformers.Qwen2VLImageProcessor(do_resize=False)
    with pytest.raises(UsageError, match="would undo what process does"):
        CaptionDataset(few[0], image_processor=processor, process=lambda sample, rng: sample)
    with pytest.raises(UsageError, match="remove_unused_columns=False"):
        CaptionDataset(few[0], image_processor=processor).collate([{"caption": "a"}])


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_a_change_of_the_processor_does_not_pass_in_silence(qwen, few):
    own, dataset = (CaptionDataset(few[0], image_processor=p) for p in (copy.deepcopy(qwen), qwen))
    qwen.max_pixels = 100**2
    with pytest.raises(UsageError, match="was changed after this dataset was made"):
        dataset[0]
    (batch,) = Loader(CaptionDataset(few[0], image_processor=qwen), 4)
    assert_agrees(batch, called(qwen, few[1]), qwen)
    assert own[0]["image_grid_thw"].prod() > batch["image_grid_thw"][0].prod()


def test_a_picture_that_the_processor_refuses_is_named(qwen, tmp_path):
    captiondb.pack([("thread", picture(1, 300), ["a"])], tmp_path / "thin.lmdb")
    with pytest.raises(ValueError, match=r"aspect ratio.*image_id 'thread'"):
        CaptionDataset(LmdbReader(tmp_path / "thin.lmdb"), image_processor=qwen)[0]


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"crop": captiondb.CenterCrop(224)}, "drop crop"),
        ({"image": False}, "image=False leaves out"),
        ({"transform": abs}, "Use augment"),
        ({"include": ["crop_top_left"]}, "drop it from include"),
        ({"include": ["target_size"]}, "drop it from include"),
    ],
)
def test_what_cannot_go_with_it_is_refused(qwen, few, settings, cure):
    with pytest.raises(UsageError, match=cure):
        CaptionDataset(few[0], image_processor=qwen, **settings)


def test_a_loader_does_not_normalise_twice(qwen, few):
    with pytest.raises(UsageError, match="drop mean and std"):
        Loader(CaptionDataset(few[0], image_processor=qwen), 2, mean=0.5, std=0.5)


def test_only_an_image_processor_is_taken(qwen, few):
    for wrong in ("Qwen/Qwen2-VL-2B", type(qwen), abs):
        with pytest.raises(TypeError, match=r"AutoImageProcessor\.from_pretrained"):
            CaptionDataset(few[0], image_processor=wrong)


def test_joined_arrays_keep_their_type_and_joined_pictures_are_refused(qwen, few, tmp_path):
    reader, path = few[0], tmp_path / "columns.lmdb"
    with captiondb.ColumnWriter(path) as writer:
        for image_id, pixels, _ in reader:
            depth = Image.new("L", pixels.shape[1::-1])
            writer.add(image_id, depth=depth, vector=np.ones(3, np.float32), pixel_values=1)
    joined = reader.join(path)
    dataset = CaptionDataset(joined, image_processor=qwen, include=["vector"])
    batch = next(iter(Loader(dataset, 2, dtype=torch.float16)))
    assert (batch["vector"].dtype, batch["pixel_values"].dtype) == (torch.float32, torch.float16)
    for name, cure in (("depth", "cannot follow"), ("pixel_values", "used twice")):
        with pytest.raises(UsageError, match=cure):
            CaptionDataset(joined, image_processor=qwen, include=[name])
