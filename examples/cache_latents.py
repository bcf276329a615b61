"""Cache VAE latents and text embeddings, then train a diffusion model without reading an image.

    python examples/cache_latents.py train.lmdb latents.lmdb

Stop it at any time: the same command skips what is cached. It needs diffusers and transformers.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from tiny_models import SIZE, WIDTH, progress, text_encoder, token_ids

from captiondb import AspectBuckets, CaptionDataset, ColumnWriter, LmdbReader, Loader

# Caching and training use the same buckets, so that the latents of a batch share a shape.
BUCKETS = AspectBuckets(SIZE, step=8, center=True)


def make_vae() -> Any:
    torch.manual_seed(0)
    vae: Any = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(8, 8, 8),
        norm_num_groups=4,
    )
    return vae.eval()


def make_unet() -> Any:
    return UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(16, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
    )


@torch.no_grad()
def cache(reader: LmdbReader, path: Path) -> int:
    """Returns how many images were left to do."""
    vae, encoder = make_vae(), text_encoder()
    with ColumnWriter(path, "a", source=reader, per_caption=["embedding"]) as writer:
        left = [image_id for image_id in reader.ids() if image_id not in writer]
        if not left:
            return 0
        dataset = CaptionDataset(reader.select_ids(left), crop=BUCKETS, caption="all")
        for batch in Loader(dataset, 64, mean=0.5, std=0.5):
            latents = vae.encode(batch["image"]).latent_dist.sample() * vae.config.scaling_factor
            texts = [caption for captions in batch["caption"] for caption in captions]
            states = encoder(token_ids(texts)).last_hidden_state.half()
            embeddings = states.split([len(captions) for captions in batch["caption"]])
            writer.add_batch(batch["image_id"], latent=latents.half(), embedding=embeddings)
            writer.flush()
    return len(left)


def train(joined: LmdbReader, steps: int) -> list[float]:
    dataset = CaptionDataset(joined, crop=BUCKETS, image=False, include=["latent", "embedding"])
    scheduler: Any = DDPMScheduler()
    unet, losses = make_unet(), []
    optimizer = torch.optim.AdamW(unet.parameters(), 3e-3)
    for batch in Loader(dataset, 8, steps=steps):
        latents, embeddings = batch["latent"].float(), batch["embedding"].float()
        noise, times = torch.randn_like(latents), torch.randint(1000, (len(latents),))
        guess = unet(scheduler.add_noise(latents, noise, times), times, embeddings).sample
        loss = torch.nn.functional.mse_loss(guess, noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Cache latents, and train from them.")
    parser.add_argument("train", type=Path, help="a packed dataset")
    parser.add_argument("columns", type=Path, help="the column file to write, or to go on with")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    torch.set_num_threads(1)  # The models are too small to gain from more.
    reader = LmdbReader(options.train).filter(lambda record: record.captions)
    print(f"cached {cache(reader, options.columns)} of {len(reader)} images")
    print(progress(train(reader.join(options.columns), options.steps)))


if __name__ == "__main__":
    main()
