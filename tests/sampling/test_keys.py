"""What counts as one key, and views of listed ids."""

import numpy as np
import pytest
import torch

from captiondb import CaptionDBError
from captiondb.sampling.keys import text_of
from tests.sampling.support import reader_of
from tests.support import labelled


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("17", [17, "17", 17.0, np.int16(17), np.float64(17), np.str_("17"), torch.tensor(17)]),
        ("0.1", [0.1, np.float64(0.1), "0.1"]),
        ("true", [True, np.True_]),
        ('["17","caf\\u00e9"]', [(17, "café"), ["17", "café"]]),
        ("", [None, "", float("nan"), [], [1, None]]),
    ],
)
def test_a_keys_text_is_the_manuals(text, values):
    assert {text_of(value) for value in values} == {text}


@pytest.fixture(params=[1, 1000], ids=["looked up", "scanned"])
def lookup_cost(request, monkeypatch):
    monkeypatch.setattr("captiondb.sampling.keys.LOOKUP_COST", request.param)


def test_select_ids_takes_ids_as_people_hold_them_in_any_epoch(reader, lookup_cost, tmp_path):
    text = reader_of([(str(one), *rest) for one, *rest in labelled(9)], tmp_path / "text.lmdb")
    reader.set_epoch(3)
    wanted = [107, 101, 107]
    forms = wanted, np.array(wanted), np.array(wanted, float), torch.tensor(wanted)
    for ids in (*forms, list(torch.tensor(wanted)), list(map(str, wanted))):
        assert reader.select_ids(ids).ids() == wanted
        assert text.select_ids(iter(ids)).ids() == ["107", "101", "107"]
    assert reader.select_ids([]).ids() == []


def test_an_id_that_the_reader_lacks_is_a_key_error(reader, lookup_cost):
    outside = reader.subset(count=6).ids()[-1]
    for view, unknown in [(reader.subset(count=5), outside)] + [
        (reader, unknown) for unknown in (7, "0107", "cat", 2**70, "1" * 5000)
    ]:
        with pytest.raises(KeyError, match=f"lacks 1 of the 2 ids, such as {unknown!r}") as caught:
            view.select_ids([view.ids()[0], unknown])
        assert isinstance(caught.value, CaptionDBError)
    for wrong in ("107", 107, [1.5], [True], [None]):
        with pytest.raises(TypeError):
            reader.select_ids(wrong)


def test_the_ids_of_any_view_select_that_view_again(reader):
    for view in reader.subset(20), reader.pairs(), reader.subset(20).repeat(2):
        again = view.select_ids(view.ids())
        assert sorted(again.records(), key=repr) == sorted(view.records(), key=repr)


def test_a_digest_is_of_the_set_of_ids(reader):
    same = reader[::-1], reader.repeat(2), reader.pairs(), reader.subset(captions=1)
    assert {view.digest() for view in same} == {reader.digest()} != {reader[1:].digest()}


def test_a_set_of_ids_or_keys_has_the_same_order_on_every_rank(reader):
    ids = [str(number) for number in range(100, 130)]
    assert reader.select_ids(set(ids)).ids() == list(range(100, 130))
    keys = [b"%d" % number for number in range(10, 40)]
    reader.set_keys(frozenset(keys))
    assert reader.get_keys() == keys


def test_a_whole_table_is_no_list_of_ids(reader):
    with pytest.raises(TypeError, match=r"df\['image_id'\]"):
        reader.select_ids(reader.to_dataframe())
