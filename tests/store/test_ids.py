"""Ids in memory."""

from captiondb.store.ids import IdIndex


def test_any_id_that_a_virtex_file_can_hold_leads_to_its_first_record():
    ids = [7, "7", 0, 256, -1, 2**70, f"{2**70:x}", 7, "", "\ud83d"]
    index = IdIndex([ids[:4], ids[4:]])
    assert [index.position_of(one) for one in ids] == [ids.index(one) for one in ids]
    assert {index.position_of(one) for one in (1, "0", 2**71, -(2**70))} == {None}
