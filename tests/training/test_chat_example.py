import json
import runpy

import pytest

import captiondb
from tests.support import ROOT, picture
from tests.training.chat_models import model_of, own_cache, processor_of  # noqa: F401

pytestmark = pytest.mark.integration


def test_the_example_learns_captions_and_writes_cocos_results(tmp_path, monkeypatch):
    coco = pytest.importorskip("pycocotools.coco")
    processor = processor_of("smolvlm")
    for part in processor, model_of("smolvlm", processor):
        part.save_pretrained(tmp_path / "model")
    # Only the picture tells which caption is right.
    captions = {7: "a red cat", 3: "the dog sits", 12: "the dog sits", 5: "a red cat"}
    records = [(n, picture(seed=len(text)), [text]) for n, text in captions.items()]
    captiondb.pack(records, packed := tmp_path / "a.lmdb")
    flags = ["--model", tmp_path / "model", "--results", results := tmp_path / "results.json"]
    flags += ["--percentage", 100, "--epochs", 80, "--learning-rate", 0.01]
    monkeypatch.setattr("sys.argv", ["example", *map(str, [packed, packed, *flags])])
    runpy.run_path(str(ROOT / "examples/finetune_smolvlm.py"), run_name="__main__")
    expected = [{"image_id": n, "caption": captions[n]} for n in sorted(captions)]
    assert json.loads(results.read_text()) == expected
    truth = coco.COCO()
    truth.dataset = {"info": {}, "images": [{"id": n} for n in captions]}
    truth.createIndex()
    assert sorted(truth.loadRes(str(results)).getImgIds()) == sorted(captions)
