"""Tensors of samples that stack although their shapes differ.

Hugging Face's Trainer rebuilds each sample's dict and calls `torch.stack` on the values. So only a
tensor itself can say how it is padded, and whether the model wants it concatenated.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from captiondb.pipeline.processors.layout import concatenated
from captiondb.training.worker_memory import rejoined


class Joining(NamedTuple):
    """How the samples' tensors become the batch's."""

    axes: int  # the batch's. Tensors that have them all are concatenated, and others stacked.
    fill: int = 0
    left: bool = False  # The padding comes before the values.

    def join(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        blocks = [tensor[... if tensor.ndim == self.axes else None] for tensor in tensors]
        joined: torch.Tensor = concatenated(blocks, self.fill, left=self.left, rejoin=rejoined)
        return joined


class Piece(torch.Tensor):
    """A tensor that `torch.stack` joins in its own way. All else gives plain tensors."""

    joining: Joining

    @staticmethod
    def of(tensor: torch.Tensor, joining: Joining) -> "Piece":
        piece = tensor.as_subclass(Piece)
        piece.joining = joining
        return piece

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.stack and len(args) == 1 and not kwargs:
                first = next(tensor for tensor in args[0] if isinstance(tensor, Piece))
                return first.joining.join(args[0])
            return function(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> "Piece":
        return Piece.of(self.clone(), self.joining)


default_collate_fn_map[Piece] = lambda pieces, **_: torch.stack(pieces)
torch.serialization.add_safe_globals([Piece, Joining])  # so that a saved sample loads
