"""The class of `to_huggingface`'s datasets. Importing this module imports `datasets`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from datasets import Dataset  # type: ignore[import-untyped]

from captiondb.errors import UsageError

# An empty struct in each reference, which Parquet refuses by its name. That stops `push_to_hub`.
NO_FILE = "a reference to a captiondb record: write files with captiondb.export"


def _keeping_class(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        result = method(self, *arguments, **options)
        result.__class__ = type(self)
        return result

    return call


def _refusing_references(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        if any(isinstance(one, dict) and NO_FILE in one for one in self.features.values()):
            raise UsageError(
                f"{method.__name__} would give references to records, and not their data. Write "
                "files with captiondb.export, get a DataFrame from reader.to_dataframe(), or read "
                "the rows with list(dataset)."
            )
        return method(self, *arguments, **options)

    return call


def _in_turn(read: Callable[..., Any], transform: Callable[..., Any], batch: Any) -> Any:
    return transform(read(batch))


class RecordDataset(Dataset):  # type: ignore[misc]
    """Refuses the methods that go past its transform, and hands that on to what is made of it."""

    def set_transform(self, transform: Any, *arguments: Any, **options: Any) -> None:
        """Give `transform` the records' values. It replaces only an earlier one of the user's."""
        earlier = self.format["format_kwargs"].get("transform")
        if earlier is not None:
            read = earlier.args[0] if isinstance(earlier, partial) else earlier
            transform = read if transform is None else partial(_in_turn, read, transform)
        super().set_transform(transform, *arguments, **options)


# The other methods copy the dataset, or call these.
for _name in "add_column", "map", "repeat", "select", "shuffle":
    if hasattr(Dataset, _name):
        setattr(RecordDataset, _name, _keeping_class(getattr(Dataset, _name)))
for _name in "to_csv", "to_dict", "to_json", "to_list", "to_pandas", "to_polars", "to_sql":
    setattr(RecordDataset, _name, _refusing_references(getattr(Dataset, _name)))
