from collections import Counter
from itertools import pairwise

import pytest

from captiondb import CaptionDataset, CaptionDBError, LmdbReader, Loader, Resize


def order(reader, records):
    """Positions in the file."""
    positions = {record[0]: position for position, record in enumerate(records)}
    return [positions[reader.record(i).image_id] for i in range(len(reader))]


@pytest.mark.parametrize("block", [2, 7, 8, 200, 1000])
def test_an_epoch_is_every_record_once_in_runs_of_neighbours(records, single, block):
    positions = order(LmdbReader(single, shuffle_block=block), records)
    assert sorted(positions) == [*range(200)]
    for start in range(0, 200, block):
        assert all(b == (a + 1) % 200 for a, b in pairwise(positions[start : start + block]))


def test_runs_and_their_order_change_with_the_epoch(records, single):
    reader, firsts, lasts = LmdbReader(single, shuffle_block=16), Counter(), Counter()
    for epoch in range(600):
        reader.set_epoch(epoch)
        firsts[reader.record(0).image_id] += 1
        lasts[reader.record(-1).image_id] += 1
    assert min(len(firsts), len(lasts)) > 170  # of 200; chance gives 190
    assert max(*firsts.values(), *lasts.values()) < 14


def test_a_subset_keeps_its_members_and_runs_through_them_in_stored_order(records, single):
    plain, blocked = (LmdbReader(single, True, 50, shuffle_block=b) for b in (None, 10))
    members, positions = sorted(order(plain, records)), order(blocked, records)
    assert sorted(positions) == members
    places = [members.index(position) for position in positions[:10]]
    assert all(b == (a + 1) % 100 for a, b in pairwise(places))


def test_repeats_do_not_stand_side_by_side(records, single):
    positions = order(LmdbReader(single, shuffle_block=8).repeat(2), records)
    assert Counter(positions) == dict.fromkeys(range(200), 2)
    assert all(len(set(positions[at : at + 8])) == 8 for at in range(0, 400, 8))


def test_a_block_of_one_is_the_full_shuffle_and_no_shuffle_has_no_blocks(records, single):
    assert order(LmdbReader(single, shuffle_block=1), records) == order(LmdbReader(single), records)
    assert order(LmdbReader(single, False, shuffle_block=8), records) == [*range(200)]


def test_a_checkpoint_knows_its_block(single):
    def loader(block):
        return Loader(CaptionDataset(LmdbReader(single, shuffle_block=block), crop=Resize(8)), 8)

    with pytest.raises(CaptionDBError, match="shuffle_block was 8 and is None"):
        loader(None).load_state_dict(loader(8).state_dict())
