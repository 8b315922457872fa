"""Cards, publishing, and bundles for machines with no network."""

from functools import partial

from ctvlp.hub.uploading import publish

publish_locally = partial(publish, local=True)


class GuardedUploads:
    """Empty: `train` does the upload, and its trainer is never asked to push."""


__all__ = ["publish"]
