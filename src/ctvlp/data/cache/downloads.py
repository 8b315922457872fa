"""Files of a dataset on the Hub, by their address: hf://datasets/OWNER/NAME[@REVISION]/PATH."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from ctvlp.errors import ManifestError, OutputError, VolumeError

_ADDRESS = re.compile(r"hf:/+datasets/([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.*))?")  # `Path` leaves one slash of two
_PAUSES_S = (10, 60, 300)

Result = TypeVar("Result")


class DownloadError(OutputError):
    """The Hub cannot be reached, or refuses the user. That is no fault of one scan, so it ends the run."""


class HubPath(NamedTuple):
    """A file in a dataset's repository. Methods raise `VolumeError` if it is not there, unless `missing_ok`."""

    repo_id: str
    revision: str
    file: str

    @classmethod
    def parse(cls, address: str) -> Self:
        if not (found := _ADDRESS.fullmatch(address.replace("\\", "/"))) or ".." in (found[3] or "").split("/"):
            raise ManifestError("is no address on the Hub", "Write hf://datasets/OWNER/NAME.", source=address)
        return cls(found[1], found[2] or "main", found[3] or "")

    def __str__(self) -> str:
        return f"hf://datasets/{self.repo_id}@{self.revision}/{self.file}".rstrip("/")

    @property
    def is_pinned(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{40}", self.revision))

    def pinned(self) -> Self:
        """At the commit that its revision means now."""
        from huggingface_hub import dataset_info

        commit = self._ask(lambda: dataset_info(self.repo_id, revision=self.revision).sha)
        return self._replace(revision=commit or self.revision)

    def etag(self, *, missing_ok: bool = False) -> str | None:
        """The Hub's digest of the content."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.repo_id, self.file, repo_type="dataset", revision=self.revision)
        return self._ask(lambda: get_hf_file_metadata(url, retry_on_errors=True).etag, missing_ok)

    def download(self, folder: Path | None = None, *, missing_ok: bool = False) -> Path | None:
        """Into `folder`, or else into the Hub's cache."""
        from huggingface_hub import hf_hub_download

        def fetch() -> Path:
            options = {"repo_type": "dataset", "revision": self.revision, "local_dir": folder}
            return Path(hf_hub_download(self.repo_id, self.file, **options))  # type: ignore[call-overload]

        return self._ask(fetch, missing_ok)

    def _ask(self, request: Callable[[], Result], missing_ok: bool = False) -> Result | None:
        """huggingface_hub resumes a broken transfer and waits out rate limits, but gives up on a transfer's 5xx."""
        from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

        pauses = list(_PAUSES_S)
        with self._explained():
            while True:
                try:
                    return request()
                except RemoteEntryNotFoundError:
                    break
                except HfHubHTTPError as error:
                    if error.response.status_code < 500 or not pauses:
                        raise
                    time.sleep(pauses.pop(0))
        if missing_ok:
            return None
        raise VolumeError("is not on the Hub", "Correct the address, or remove the row.", source=str(self))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

        try:
            yield
        except (RepositoryNotFoundError, RevisionNotFoundError) as error:
            remedy = "Check the name. If it is gated or private, accept its terms on its page, and run `hf auth login`."
            raise DownloadError("does not exist, or is closed to you", remedy, source=str(self)) from error
        except Exception as error:  # HTTP, Xet and the disk each raise their own
            cause = f"could not be downloaded ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
            remedy = "Check the connection and the free space, then run the same command again: it continues."
            raise DownloadError(cause, remedy, source=str(self)) from error
