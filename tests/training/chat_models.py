"""Real processors and architectures of transformers, small enough to need no download."""

import re
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

import captiondb
from tests.support import picture

WORDS = ["a", "red", "cat", "dog", "sits", "on", "the", "mat", "what", "is", "it", "user", "12"]
START, END = "<|im_start|>", "<|im_end|>"
_SPECIAL = [START, END, "<pad>", "<s>", "<image>", "<video>", "<img>", "</img>", "<soft>"]
_SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]

# transformers finds the answers by these marks. The processors get the template without them.
MARKED = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% macro body(message) %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% for call in message.tool_calls %}call {{ call.function | tojson }}{% endfor %}<|im_end|>"
    "{% endmacro %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}{% generation %}{{ body(message) }}{% endgeneration %}"
    "{% else %}{{ body(message) }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATE = re.sub(r"{% (end)?generation %}", "", MARKED)


def tokenizer(**names):
    """Line breaks merge, as Gemma's do with those that it puts around a picture."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" " + " ".join(WORDS), "assistant", "\n\n", "\n\n\n"], trainer)
    first = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=first)
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token=END,
        pad_token="<pad>",
        extra_special_tokens={"image_token": "<image>", "video_token": "<video>"} | names,
    )


def new_processor(name):
    library = pytest.importorskip("transformers")
    square, chat = {"height": 32, "width": 32}, {"chat_template": TEMPLATE}
    cropped = {"size": {"shortest_edge": 32}, "crop_size": square}
    llava = {"patch_size": 8, "vision_feature_select_strategy": "full", **chat}
    if name == "smolvlm":
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        images = library.Idefics3ImageProcessor(**sizes)
        return library.Idefics3Processor(images, tokenizer(), image_seq_len=4, **chat)
    if name == "qwen":
        images = library.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=112 * 112)
        videos = library.Qwen2VLVideoProcessor()
        return library.Qwen2VLProcessor(images, tokenizer(), videos, **chat)
    if name == "internvl":
        words = tokenizer(
            start_image_token="<img>", end_image_token="</img>", context_image_token="<image>"
        )
        images = library.GotOcr2ImageProcessor(size=square, max_patches=4)
        return library.InternVLProcessor(images, words, library.InternVLVideoProcessor(), 4, **chat)
    if name == "gemma":
        words = tokenizer(boi_token="<image>", eoi_token="</img>", image_token="<soft>")
        images = library.Gemma3ImageProcessor(size=square)
        return library.Gemma3Processor(images, words, "<s>" + TEMPLATE, image_seq_length=4)
    if name == "llava":
        return library.LlavaProcessor(library.CLIPImageProcessor(**cropped), tokenizer(), **llava)
    if name == "llava_next":
        grids = [[32, 64], [64, 32], [64, 64]]
        images = library.LlavaNextImageProcessor(**cropped, image_grid_pinpoints=grids)
        return library.LlavaNextProcessor(images, tokenizer(), **llava)
    if name == "pixtral":
        images = library.PixtralImageProcessor(size={"longest_edge": 64})
        ends = {"image_token": "<image>", "image_break_token": "<img>", "image_end_token": "</img>"}
        return library.PixtralProcessor(images, tokenizer(), **ends, **chat)
    assert name == "mllama"
    images = library.MllamaImageProcessor(size=square)
    return library.MllamaProcessor(images, tokenizer(), chat_template="<s>" + TEMPLATE)


processor_of = cache(new_processor)  # Do not change these.
COMPILED = ["smolvlm", "qwen", "internvl", "gemma", "llava", "llava_next"]
UNKNOWN = ["pixtral", "mllama"]


def model_of(name, processor):
    library = pytest.importorskip("transformers")
    torch.manual_seed(0)
    layers = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    layers["num_attention_heads"] = 2
    words = processor.tokenizer
    text = layers | {"vocab_size": len(words), "num_key_value_heads": 2}
    text |= {
        f"{kind}_token_id": getattr(words, f"{kind}_token_id") for kind in ("bos", "eos", "pad")
    }
    shared = {"image_token_id": processor.image_token_id, "pad_token_id": words.pad_token_id}
    if name == "smolvlm":
        vision = layers | {"image_size": 32, "patch_size": 8}
        config = library.Idefics3Config(text_config=text, vision_config=vision, **shared)
    else:
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
        vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2}
        config = library.Qwen2VLConfig(text_config=text, vision_config=vision, **shared)
    return library.AutoModelForImageTextToText.from_config(config)


def says(role, *parts, **others):
    """A message. None stands for the picture."""
    content = [{"type": "text", "text": part} if part else {"type": "image"} for part in parts]
    return {"role": role, "content": content, **others}


def write(path, conversations):
    """A record for each list of conversations, with pictures of many shapes. Returns those."""
    shapes = [(48, 64), (150, 40), (33, 200), (90, 91), (20, 20)]
    pictures = [picture(*shapes[n % len(shapes)], n % 10) for n in range(len(conversations))]
    with captiondb.LmdbWriter(path) as writer:
        for number, own in enumerate(conversations):
            writer.add(number, pictures[number], conversations=own)
    return pictures


def mixed_lengths(count, seed=0):
    """One conversation for each record, of one to four answers."""
    random = np.random.default_rng(seed)

    def words(typical):
        return " ".join(random.choice(WORDS, 1 + int(random.exponential(typical))))

    def turns(number):
        picture = [] if number else [None]
        return says("user", *picture, words(4)), says("assistant", words(12))

    return [
        [[turn for number in range(random.integers(1, 5)) for turn in turns(number)]]
        for _ in range(count)
    ]


def processed(processor, conversations, pictures, *, generate=False, **options):
    """The batch that transformers makes, with labels by the template's marks."""

    def shown(message, pixels):
        image = {"image": Image.fromarray(pixels)}
        parts = [part | image if part["type"] == "image" else part for part in message["content"]]
        return message | {"content": parts}

    pairs = zip(conversations, pictures, strict=True)
    batch = processor.apply_chat_template(
        [[shown(message, pixels) for message in messages] for messages, pixels in pairs],
        chat_template=processor.chat_template.replace(TEMPLATE, MARKED),
        **options,
        add_generation_prompt=generate,
        return_assistant_tokens_mask=not generate,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True, "padding_side": "left" if generate else "right"},
    )
    if not generate:
        batch["labels"] = batch["input_ids"].where(batch.pop("assistant_masks") == 1, -100)
    return dict(batch)


def learnt(processor, labels):
    """The text of each run of labels."""
    runs = np.split(labels.numpy(), np.flatnonzero(np.diff(labels.numpy() == -100)) + 1)
    return [processor.tokenizer.decode(run) for run in runs if run[0] != -100]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONDB_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
