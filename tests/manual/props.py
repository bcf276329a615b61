"""What examples take for granted. Each prop is made for the pages whose examples name it."""

import csv
import json
import os
import re
import shutil
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import captiondb
from captiondb.sources.demo import draw_dataset
from tests.services import S3Server, aws_environment
from tests.support import ROOT

COCO = Path("datasets/coco")
PICTURES = [COCO / f"train2017/{number:012d}.jpg" for number in range(1, 11)]
_PROPS = {}


def prepare(session, code):
    for folder in ("configs", "examples", "scripts"):
        Path(folder).symlink_to(ROOT / folder)
    draw_dataset(COCO, {"train": 40, "val": 8})
    for name, make in _PROPS.items():
        mention = re.search(rf"(-o )?(?<![\w/]){re.escape(name)}", code)
        if mention and not mention[1]:  # unless the page writes it first
            make(session, name)


def _prop(*names):
    def register(make):
        _PROPS.update(dict.fromkeys(names, make))
        return make

    return register


@_prop("train.lmdb", "val.lmdb", "cc3m.lmdb")
def _packed(session, name):
    captiondb.pack(COCO, name, split="train" if name == "train.lmdb" else "val")


@_prop("cat.jpg", "dog.jpg")
def _picture(session, name):
    shutil.copy(PICTURES[0], name)


@_prop("better.json")
def _new_captions(session, name):
    Path(name).write_text(json.dumps([{"image_id": 1, "caption": "Two shapes."}]))


@_prop("labels.csv")
def _labels(session, name):
    Path(name).write_text("image_id,label\n" + "".join(f"{i},{i % 3}\n" for i in range(1, 41)))


@_prop("flickr30k")
def _flickr(session, name):
    shutil.copytree(COCO / "val2017", f"{name}/images")
    rows = [f"{n.name}| 0| The shapes of {n.stem}." for n in Path(name, "images").iterdir()]
    Path(name, "results.csv").write_text("\n".join(["image_name| comment_number| comment", *rows]))


@_prop("captions.csv")
def _table(session, name):
    with Path(name).open("w") as file:
        rows = [(path.name, "Two shapes.") for path in PICTURES]
        csv.writer(file).writerows([("image", "caption"), *rows])


@_prop("https://example.org/")
def _website(session, name):
    shutil.copytree(COCO / "train2017", "site/images")
    handler = partial(SimpleHTTPRequestHandler, directory="site")
    server = session.stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    session.stack.callback(server.shutdown)
    session.urls[name] = f"http://127.0.0.1:{server.server_port}/"


@_prop("s3://bucket/")
def _bucket(session, name):
    records = [(number, path, ["Two shapes."]) for number, path in enumerate(PICTURES)]
    captiondb.pack(records, "ten.lmdb")
    captiondb.export("ten.lmdb", "s3/bucket/cc12m/%05d.tar", format="webdataset", max_count=1)
    server = S3Server(Path("s3").resolve())
    session.stack.callback(server.stop)
    server.start()
    os.environ.update(aws_environment(server.endpoint))


def _bert_tokenizer():
    from transformers import BertTokenizer

    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a an to the of left right"
    return BertTokenizer({word: n for n, word in enumerate(words.split())}, model_max_length=16)


# transformers looks in a folder of a model's name before it asks the hub.
@_prop("google-bert/bert-base-uncased")
def _saved_tokenizer(session, name):
    _bert_tokenizer().save_pretrained(name)


@_prop("HuggingFaceTB/SmolVLM-256M-Instruct")
def _saved_smolvlm(session, name):
    from tests.training.chat_models import model_of, processor_of

    for part in processor_of("smolvlm"), model_of("smolvlm", processor_of("smolvlm")):
        part.save_pretrained(name)


@_prop("tokenizer=tokenizer")
def _tokenizer(session, name):
    session.names["tokenizer"] = _bert_tokenizer()


@_prop("keras_model")
def _keras_model(session, name):
    import keras

    layers = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(16)]
    session.names[name] = model = keras.Sequential([keras.Input((224, 224, 3)), *layers])
    model.compile(loss="mse")


@_prop("init_process_group")
def _torchrun(session, name):
    """One rank. Its rendezvous would listen on every interface, but shares this one's socket."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    session.names["_rendezvous"] = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), GLOO_SOCKET_IFNAME=loopback)
    os.environ.update(RANK="0", WORLD_SIZE="1")


def _loss(model, batch):
    return model(batch["image"].float().mean((2, 3)) / 255).square().mean()


@_prop("model, optimizer")
def _model(session, name):
    import torch

    model = torch.nn.Linear(3, 1)
    session.names.update(model=model, optimizer=torch.optim.SGD(model.parameters()), loss_of=_loss)


@_prop("MyModule")
def _lightning_module(session, name):
    import lightning
    import torch

    class MyModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(3, 1)

        def training_step(self, batch):
            return _loss(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    session.names[name] = MyModule


@_prop("MyTrainer")
def _hugging_face_trainer(session, name):
    from transformers import Trainer

    class MyTrainer(Trainer):
        def compute_loss(self, model, inputs, **_):
            return _loss(model, inputs)

    session.names[name] = MyTrainer
