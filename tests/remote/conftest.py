from tests.remote.datasets import packed, photos, url  # noqa: F401
