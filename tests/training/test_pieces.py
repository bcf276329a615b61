import copy
import pickle

import pytest
import torch
from torch.utils.data import default_collate

from captiondb.training.pieces import Joining, Piece


@pytest.mark.parametrize("join", [torch.stack, default_collate])
@pytest.mark.parametrize(
    ("joining", "values", "expected"),
    [
        (Joining(2), [[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        (Joining(2, fill=-100), [[1], [3, 4]], [[1, -100], [3, 4]]),
        (Joining(2, left=True), [[1], [3, 4]], [[0, 1], [3, 4]]),
        (Joining(2), [[[1]], [[2, 3], [4, 5]]], [[1, 0], [2, 3], [4, 5]]),
    ],
)
def test_pieces_join_in_their_own_way_even_as_copies(join, joining, values, expected, tmp_path):
    pieces = [Piece.of(torch.tensor(value), joining) for value in values]
    torch.save(pieces, tmp_path / "saved.pt")
    copies = copy.deepcopy(pieces), pickle.loads(pickle.dumps(pieces))
    for own in (pieces, *copies, torch.load(tmp_path / "saved.pt")):
        whole = join(own)
        assert type(whole) is torch.Tensor and whole.tolist() == expected


def test_what_is_computed_from_a_piece_is_a_plain_tensor():
    piece = Piece.of(torch.arange(3), Joining(1))
    assert type(piece[None]) is type(piece + 1) is torch.Tensor
    assert torch.stack([piece, piece], 1).shape == (3, 2)
