"""`Mix`: several readers, drawn from by weight."""

from collections.abc import Sequence

from torch.utils.data import ConcatDataset, Dataset, Subset

from captiondb.errors import UsageError
from captiondb.items import ReaderItem, read_item
from captiondb.reader import LmdbReader
from captiondb.runtime.arguments import check_int, check_number, check_seed
from captiondb.sampling.epochs import SharedEpoch, Shuffles, locate
from captiondb.sampling.population import Mixture, Population, whole_weights
from captiondb.store.base import Record, Store


class Mix(Shuffles, Dataset[ReaderItem]):
    """Stands where a reader does. `CaptionDataset` adds `source`, the reader's number in the list.

    Each reader gives all its records before it gives any again, across epochs too.

    Args:
        readers: Readers, or views of them.
        weights: Each reader's share of the draws. They need not add up to 1.
        epoch_size: The draws in an epoch. By default, as many as the readers have records.
        seed: The seed of the draws and the augmentation.
    """

    def __init__(
        self,
        readers: Sequence[LmdbReader],
        weights: Sequence[float],
        *,
        epoch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self._readers = list(readers)
        for reader in self._readers:
            if not isinstance(reader, LmdbReader):
                raise wrong_kind("readers must be LmdbReaders", reader)
            if not len(reader):
                raise UsageError(f"{reader!r} has nothing to draw")
        shares = [check_number("a weight", weight, 0, 1e300) for weight in weights]
        if len(shares) != len(self._readers) or not any(shares):
            raise UsageError(
                f"{len(self._readers)} readers need as many weights, not all 0; got {shares}"
            )
        self._weights = whole_weights(shares)
        size = sum(map(len, self._readers)) if epoch_size is None else epoch_size
        self._size, self._seed = check_int("epoch_size", size, 1), check_seed("seed", seed)
        self._mixed_id_types = len({type(r.record(0).image_id) for r in self._readers}) > 1
        self._shared = SharedEpoch()

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        shares = [round(weight / sum(self._weights), 6) for weight in self._weights]
        settings = f"weights={shares}, epoch_size={self._size}, seed={self._seed}"
        return f"{type(self).__name__}({self._readers}, {settings})"

    def __getitem__(self, index: int) -> ReaderItem:
        return read_item(*self._locate(index))

    def record(self, index: int) -> Record:
        """Return everything about `mix[index]` but its image, which is not read.

        Args:
            index: The number of a draw in the current epoch.
        """
        store, position = self._locate(index)
        return store.record(position)

    def _locate(self, index: int) -> tuple[Store, int]:
        population = self.__captiondb_population__()
        draws = locate(population, self._shared, [index])
        return population.stores[draws.sources[0]], int(draws.positions[0])

    def __captiondb_population__(self) -> Population:
        parts = [reader.__captiondb_population__() for reader in self._readers]
        return Mixture(parts, self._weights, self._size, self._seed, self._mixed_id_types)


def wrong_kind(rule: str, given: object, cure: str = "") -> TypeError:
    """The error for something that is no reader or dataset of ours."""
    if isinstance(given, Subset):
        cure = " Use reader.split, reader.subset or reader.select in place of torch's Subset."
    elif isinstance(given, ConcatDataset):
        cure = " Use a Mix of the readers in place of torch's ConcatDataset."
    return TypeError(f"{rule}, not a {type(given).__name__}.{cure}")
