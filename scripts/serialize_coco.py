#!/usr/bin/env python3
"""Pack a COCO Captions split, with the flags of VirTex's script for the same job."""

import argparse

from captiondb import pack
from captiondb.cli.output import exit_on_failure


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-d", "--data-root", default="datasets/coco", help="COCO's root folder.")
    add("-s", "--split", default="train", help="train or val.")
    add("-b", "--batch-size", type=int, help="Has no effect: packing bounds its own memory.")
    add("-j", "--cpu-workers", type=int, help="Threads. Default: one per core.")
    add("-e", "--short-edge-size", type=int, help="Shrink images to this short edge.")
    add("-o", "--output", help="Default: datasets/serialized/coco_SPLIT2017.lmdb.")
    add("--overwrite", action="store_true", help="Replace a dataset that is at the output.")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    with exit_on_failure():
        report = pack(
            arguments.data_root,
            arguments.output or f"datasets/serialized/coco_{arguments.split}2017.lmdb",
            split=arguments.split,
            workers=arguments.cpu_workers,
            short_edge_size=arguments.short_edge_size,
            overwrite=arguments.overwrite,
        )
        print(report)


if __name__ == "__main__":
    main()
