"""Add a model's caption to every image of a dataset. The images keep their bytes.

python examples/caption_with_ray.py train.lmdb captioned
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import captiondb


class Captioner:
    def __init__(self, name: str) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.processor = AutoProcessor.from_pretrained(name)
        self.model: Any = AutoModelForImageTextToText.from_pretrained(name)
        self.model.to(self.device)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        images = [image.copy() for image in batch.pop("image")]  # `stored` stands in for them.
        inputs = self.processor(images=images, return_tensors="pt").to(self.device)
        tokens = self.model.generate(**inputs, max_new_tokens=30)
        texts = self.processor.batch_decode(tokens, skip_special_tokens=True)
        captions = [[*old, text] for old, text in zip(batch["captions"], texts, strict=True)]
        return batch | {"captions": captions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("output", help="a folder or URL for the shards")
    parser.add_argument("--model", default="Salesforce/blip-image-captioning-base")
    parser.add_argument("--copies", type=int, default=1, help="of the model")
    parser.add_argument("--gpus", type=float, default=0, help="for each copy")
    arguments = parser.parse_args()

    records = captiondb.to_ray(captiondb.LmdbReader(arguments.dataset), stored=True)
    captioned = records.map_batches(
        Captioner,
        fn_constructor_args=[arguments.model],
        batch_size=32,
        concurrency=arguments.copies,
        num_gpus=arguments.gpus,
    )
    print(captiondb.pack(captioned, arguments.output, ray="auto"))


if __name__ == "__main__":
    main()
