"""Real architectures, tiny and untrained, so that the examples of columns need no download.

For real work, load pretrained models with `from_pretrained`, and use their tokenizer.
"""

import zlib
from typing import Any

import torch
from transformers import CLIPConfig, CLIPModel, CLIPTextConfig, CLIPTextModel

SIZE, TOKENS, WIDTH = 32, 16, 32
_START, _END, _VOCABULARY = 0, 1, 512
_LAYERS: dict[str, Any] = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_TEXT = _LAYERS | {
    "vocab_size": _VOCABULARY,
    "max_position_embeddings": TOKENS,
    "bos_token_id": _START,
    "eos_token_id": _END,
    "pad_token_id": _END,
}


def token_ids(captions: list[str]) -> torch.Tensor:
    """Hashed words, which need no vocabulary file."""
    rows = []
    for caption in captions:
        words = caption.lower().rstrip(".").split()[: TOKENS - 2]
        ids = [2 + zlib.crc32(word.encode()) % (_VOCABULARY - 2) for word in words]
        rows.append([_START, *ids] + [_END] * (TOKENS - 1 - len(ids)))
    return torch.tensor(rows)


def text_encoder() -> Any:
    torch.manual_seed(0)
    return CLIPTextModel(CLIPTextConfig(**_TEXT)).eval()


def clip(seed: int = 0) -> Any:
    torch.manual_seed(seed)
    vision = _LAYERS | {"image_size": SIZE, "patch_size": 8}
    return CLIPModel(CLIPConfig(text_config=_TEXT, vision_config=vision, projection_dim=WIDTH))


def train_clip(model: Any, loader: Any) -> list[float]:
    """One pass over the loader. Returns each step's loss."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    for batch in loader:
        loss = model(token_ids(batch["caption"]), batch["image"], return_loss=True).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def progress(losses: list[float]) -> str:
    """The mean loss of the first five steps and of the last five."""
    first, last = (sum(some) / len(some) for some in (losses[:5], losses[-5:]))
    return f"loss {first:.3f} -> {last:.3f} in {len(losses)} steps"
