"""Mean PSNR of the crops that the speed benchmark makes, against Pillow's crop and resize.

python -m benchmarks.quality COCO_ROOT LARGE_PHOTOS
"""

import numpy as np
from PIL import Image

import captiondb
from benchmarks import workloads
from benchmarks.contenders import ours
from benchmarks.workloads import SIZE, WORKLOADS
from captiondb.images.resize import HIGH, LOW, Window
from captiondb.sampling.order import Indices, RandomKeys

_CROPS = 200


class _Noting(captiondb.RandomResizedCrop):
    def windows(self, sizes: Indices, keys: RandomKeys) -> Window:
        windows = super().windows(sizes, keys)
        (top, bottom), (left, right) = windows[0, :, LOW : HIGH + 1].astype(int).tolist()
        self.box = left, top, right, bottom
        return windows


def main() -> None:
    arguments = workloads.argument_parser(__doc__).parse_args()
    for name, workload in WORKLOADS.items():
        folder, crop = workloads.prepared(name, arguments), _Noting(SIZE)
        dataset = captiondb.CaptionDataset(
            captiondb.LmdbReader(ours.packed(folder, workload.raw)), crop=crop
        )
        dataset.set_epoch(0)
        scores = []
        for index in range(_CROPS):
            sample = dataset[index]
            source = Image.open(folder / "images" / f"{sample['image_id']}.jpg").convert("RGB")
            expected = np.asarray(
                source.crop(crop.box).resize((SIZE, SIZE), Image.Resampling.BILINEAR), float
            )
            error = np.mean((sample["image"].numpy().transpose(1, 2, 0) - expected) ** 2)
            scores.append(10 * np.log10(255**2 / max(error, 1e-3)))
        print(f"{workload.title:30}{np.mean(scores):5.1f} dB (least {min(scores):.1f})")


if __name__ == "__main__":
    main()
