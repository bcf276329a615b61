"""How much data does the model of train_clip.py need? Train it on subsets of one file.

    python examples/low_data_sweep.py train.lmdb val.lmdb --percentages 2 10 100 --seeds 3

For one seed, each subset holds the smaller ones. Each run takes the same number of full batches.
The plot needs matplotlib.
"""

from pathlib import Path
from statistics import mean

import torch
from matplotlib.figure import Figure
from train_clip import Training, make_parser

from captiondb import LmdbReader


def plot(accuracies: dict[int, list[float]], steps: int, path: Path) -> None:
    """The mean at each size, in a band from the worst seed to the best."""
    sizes = sorted(accuracies)
    runs = [[100 * accuracy for accuracy in accuracies[size]] for size in sizes]
    figure = Figure(figsize=(5, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(sizes, list(map(mean, runs)), "o-", label="mean")
    axes.fill_between(sizes, list(map(min, runs)), list(map(max, runs)), alpha=0.25, label="range")
    axes.set(xscale="log", xlabel="Training images", ylabel="Validation accuracy (%)", ylim=0)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    axes.legend(title=f"{len(runs[0])} seeds, {steps} steps")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = make_parser("Train a tiny CLIP on growing subsets of one file.")
    parser.add_argument("--percentages", type=float, nargs="+", default=[2, 10, 100])
    parser.add_argument("--seeds", type=int, default=3, help="runs of each size")
    parser.add_argument("--plot", type=Path, default=Path("sweep.png"))
    options = parser.parse_args()
    torch.set_num_threads(1)  # The model is too small to gain from more.
    validation = LmdbReader(options.validation, shuffle=False)
    accuracies: dict[int, list[float]] = {}
    for percentage in options.percentages:
        for seed in range(options.seeds):
            # The seed chooses the images, their order and crops, and the initial weights.
            subset = LmdbReader(options.train, seed=seed).subset(percentage, seed=seed)
            training = Training(subset, validation, steps=options.steps, seed=seed)
            for _ in training.steps(options.steps):
                pass
            score = training.score()
            accuracies.setdefault(len(subset), []).append(score.accuracy)
            chosen = f"{len(subset):5} images  seed {seed}  digest {subset.digest()}"
            print(f"{percentage:5g}%  {chosen}  {score}", flush=True)
    plot(accuracies, options.steps, options.plot)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
