"""Downloads from the Hub: retries, the cause of a failure, and files by their address, hf://datasets/OWNER/NAME/PATH."""

import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import huggingface_hub as hub

from ctvlp.errors import ManifestError, OutputError, VolumeError

logger = logging.getLogger(__name__)

_ADDRESS = re.compile(r"hf:/+datasets/([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.*))?")  # `Path` leaves one slash of two
_PAUSES_S = (10, 60, 300)
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3})")
_LONGEST_CAUSE = 600
_ACCESS = (
    "Check the name. If it is gated or private, accept its terms on its page, and run `hf auth login` with a token "
    "that may read gated repos."
)
_REMEDIES = {
    **dict.fromkeys((401, 403, 404), _ACCESS),
    402: "Your account has used up its download allowance. Wait until it renews, or raise it.",
    429: "The Hub limits how often you may ask. Wait, and run the same command again.",
}

Result = TypeVar("Result")


class DownloadError(OutputError):
    """The Hub cannot be reached, or refuses the user. That is no fault of one scan, so it ends the run."""


class Failure(NamedTuple):
    """Why a request to the Hub failed: its HTTP `status` if it got one, and the library's whole message on one line."""

    status: int | None
    cause: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """The libraries wrap a refusal in an error that blames the connection, so its causes are searched too."""
        chain = [error]
        while (inner := chain[-1].__cause__) and inner not in chain:
            chain.append(inner)
        answered = next((one for one in chain if getattr(one, "response", None) is not None), error)
        text = " ".join(str(answered).split()) or type(answered).__name__
        in_text = _XET_STATUS.search(text)  # hf_xet raises built-in errors
        status = getattr(getattr(answered, "response", None), "status_code", None) or (in_text and int(in_text[1]))
        return cls(status or None, re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", text)[:_LONGEST_CAUSE])  # signed URLs

    @property
    def is_temporary(self) -> bool:
        return self.status >= 500 or self.status == 429 if self.status else "CAS Client Error" in self.cause

    def remedy(self, otherwise: str) -> str:
        return _REMEDIES.get(self.status or 0, otherwise)


def retried(request: Callable[[], Result]) -> Result:
    """huggingface_hub and hf_xet retry for a few seconds at most. This waits out an outage of some minutes."""
    for pause in _PAUSES_S:
        try:
            return request()
        except Exception as error:  # HTTP, Xet and the disk raise different errors
            if not Failure.of(error).is_temporary:
                raise
            logger.warning("The Hub is busy or down. Trying again in %d seconds.", pause)
            time.sleep(pause)
    return request()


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
        """The same file, at the commit that its revision now points to."""
        commit = self._ask(lambda: hub.dataset_info(self.repo_id, revision=self.revision).sha)
        return self._replace(revision=commit or self.revision)

    def etag(self, *, missing_ok: bool = False) -> str | None:
        """The Hub's digest of the content."""
        url = hub.hf_hub_url(self.repo_id, self.file, repo_type="dataset", revision=self.revision)
        return self._ask(lambda: hub.get_hf_file_metadata(url, retry_on_errors=True).etag, missing_ok)

    def download(self, folder: Path | None = None, *, missing_ok: bool = False) -> Path | None:
        """Into `folder`, or else into the Hub's cache."""
        options: dict[str, Any] = {"repo_type": "dataset", "revision": self.revision, "local_dir": folder}
        return self._ask(lambda: Path(hub.hf_hub_download(self.repo_id, self.file, **options)), missing_ok)

    def _ask(self, request: Callable[[], Result], missing_ok: bool = False) -> Result | None:
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            return retried(request)
        except RemoteEntryNotFoundError:
            if missing_ok:
                return None
            remedy = "Correct the address, or remove the row."
            raise VolumeError("is not on the Hub", remedy, source=str(self)) from None
        except Exception as error:
            failure = Failure.of(error)
            what = "does not exist, or is closed to you" if failure.status in (401, 404) else "could not be downloaded"
            remedy = "Check the connection and the free space, and run the same command again. Finished files are kept."
            raise DownloadError(f"{what} ({failure.cause})", failure.remedy(remedy), source=str(self)) from error
