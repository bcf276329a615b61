"""How much data does the model of train_clip.py need? Train it on subsets of one file.

    python examples/low_data_sweep.py train.lmdb val.lmdb --percentages 2 10 100

Each subset holds the smaller ones, and each run takes the same number of steps.
"""

import torch
from train_clip import Training, make_parser

from captiondb import LmdbReader


def main() -> None:
    parser = make_parser("Train a tiny CLIP on growing subsets of one file.")
    parser.add_argument("--percentages", type=float, nargs="+", default=[2, 10, 100])
    options = parser.parse_args()
    torch.set_num_threads(1)  # The model is too small to gain from more.
    validation = LmdbReader(options.validation, shuffle=False)
    for percentage in options.percentages:
        subset = LmdbReader(options.train, percentage=percentage)
        training = Training(subset, validation)
        for _ in training.steps(options.steps):
            pass
        print(f"{percentage:5g}%  {len(subset):5} images  {training.score()}", flush=True)


if __name__ == "__main__":
    main()
