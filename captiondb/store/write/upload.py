"""A single file for a URL: built on a local disk, and then uploaded."""

import os
from typing import Any

from xxhash import xxh3_64_hexdigest

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, StorageOptions
from captiondb.store.read.opening import is_dataset
from captiondb.store.write.builder import Builder
from captiondb.store.write.scratch import workplace
from captiondb.store.write.staging import check_may_replace, not_a_dataset


class Uploader(Builder):
    def __init__(
        self, target: AnyPath, storage_options: StorageOptions, *, replace: bool, **details: Any
    ) -> None:
        self._target, self._options, self._replace = target, storage_options, replace
        target.check_file_name("train.lmdb")
        self._check_target()
        # The same URL has the same place, where the same command finds the work so far.
        self._built = workplace() / f"{xxh3_64_hexdigest(os.fsencode(str(target)))}.lmdb"
        super().__init__(self._built, replace=True, **details)
        self.name = str(target)

    def _check_target(self) -> None:
        target = self._target
        if not target.is_file():
            if target.is_dir():
                raise not_a_dataset(str(target), is_folder=True)
        elif not is_dataset(target.full_name, self._options):
            raise not_a_dataset(str(target), is_folder=False)
        else:
            check_may_replace(target, str(target), self._replace)

    def finish(self) -> None:
        super().finish()
        try:
            self._check_target()
            self._target.publish(self._built)
        except CaptionDBError as error:
            raise CaptionDBError(f"{error} The finished file is {self._built}.") from None
