"""The former name of `PackedStore`."""

from captiondb.store.read.packed import PackedStore

FileStore = PackedStore
