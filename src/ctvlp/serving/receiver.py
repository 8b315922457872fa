"""The DICOM receiver: it takes studies by C-STORE, scores each once it is quiet, and sends the SR or SEG on."""

import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pydicom
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, evt, sop_class
from pynetdicom.status import code_to_category

from ctvlp.core.files import locked
from ctvlp.data import scan_of
from ctvlp.data.dataset.rows import Row
from ctvlp.errors import InputError, VolumeError
from ctvlp.inference.batch.inputs import list_scans
from ctvlp.inference.batch.jobs import public_name
from ctvlp.inference.batch.table import Job, Line, route, table_columns, table_line
from ctvlp.inference.engine import HOW_TO_FORCE, REFUSAL, Result
from ctvlp.serving.server import WORKER, log, log_failure
from ctvlp.serving.spool import Spool
from ctvlp.volumes.io.dicom.writing import write_dicom_sr

SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
POLL_SECONDS, RETRY_SECONDS = 0.25, 5.0
SCORED_AGAIN = "More images of this study arrived, so this replaces any earlier result."
INCOMPLETE = "only part of a series is here, since its earlier images were removed. Send the whole study again."
_AE_TITLE = r"(?=\s*[^\s@])[ -?A-\[\]-~]{1,16}"  # printable ASCII without @ or a backslash, and not blank
_DESTINATION = re.compile(rf"({_AE_TITLE})@\[?(.+?)\]?:(\d{{1,5}})")


@dataclass(frozen=True)
class Receiver:
    """A receiver's settings, which are checked when it is made.

    Args:
        senders: The calling AE titles that are accepted.
        send_to: Where the results go, as `AE_TITLE@HOST:PORT`.
        spool: The folder that holds studies and unsent results.
        ae_title: The receiver's.
        quiet_seconds: A study is scored when no image of it has arrived for this long.
        keep_hours: How long a scored study's images are kept, in case more arrive.
    """

    senders: Sequence[str]
    send_to: str
    spool: Path
    ae_title: str = "CTVLP"
    quiet_seconds: float = 60
    keep_hours: float = 24

    def __post_init__(self) -> None:
        if not self.senders:  # pynetdicom would accept everyone
            raise InputError("the receiver has no sender", "Name each one's AE title with --sender.")
        for title in (*self.senders, self.ae_title):
            if not re.fullmatch(_AE_TITLE, title):
                raise InputError(f"{title!r} is no AE title", "Give up to 16 ASCII characters, without @ or \\.")
        if not (parts := _DESTINATION.fullmatch(self.send_to)) or not 0 < int(parts[3]) < 2**16:
            raise InputError(f"cannot be {self.send_to!r}", "Give AE_TITLE@HOST:PORT.", source="--send-to")

    @contextmanager
    def running(self, jobs: Sequence[Job], host: str, port: int) -> Iterator[int]:
        """Receive, score and send in other threads while the block runs. Yields the port, as 0 takes any free one."""
        with locked(self.spool), ExitStack() as stack:
            spool, stopped, listener = Spool(self.spool), threading.Event(), AE(self.ae_title)
            listener.require_calling_aet = list(self.senders)
            listener.maximum_pdu_size = 2**20  # each PDU costs a turn of a Python loop
            for context in AllStoragePresentationContexts:
                listener.add_supported_context(str(context.abstract_syntax), ALL_TRANSFER_SYNTAXES)
            listener.add_supported_context(sop_class.Verification)  # type: ignore[attr-defined]
            rejected = "Refused an association: its AE title is no --sender, or 10 are open."
            handlers: Any = [(evt.EVT_C_STORE, _store, [spool]), (evt.EVT_REJECTED, lambda _: log(rejected))]
            try:
                server: Any = listener.start_server((host, port), block=False, evt_handlers=handlers)
            except OSError as error:
                cause = f"cannot listen on port {port}: {error.strerror}"
                raise InputError(cause, "Give another with --dicom-port.") from None
            stack.callback(listener.shutdown)
            for step in (lambda: self._score_due(spool, jobs, stopped), lambda: self._send(spool)):
                (thread := threading.Thread(target=_repeat, args=[step, stopped])).start()
                stack.callback(thread.join)
            stack.callback(stopped.set)
            yield server.server_address[1]

    def _score_due(self, spool: Spool, jobs: Sequence[Job], stopped: threading.Event) -> bool:
        for study in list(spool.last_change):
            if stopped.is_set() or not spool.is_due(study, self.quiet_seconds):
                continue
            stamp = spool.begin(study)
            with tempfile.TemporaryDirectory(dir=spool.partial) as folder:
                try:
                    lines = WORKER.submit(_score, jobs, spool, study, Path(folder)).result()
                except Exception as error:
                    log_failure(f"Study {study} will be tried again. Scoring it", error)
                    continue
                if spool.finish(study, stamp, lines, sorted(Path(folder).glob("*.dcm"))):
                    withheld = sum(bool(line["error"]) for line in lines)
                    log(f"Scored results/{study}.json: {len(lines) - withheld} result(s), {withheld} withheld.")
        spool.remove_old(3600 * self.keep_hours)
        return True

    def _send(self, spool: Spool) -> bool:
        """Send what is in the outbox, and tell whether the destination took all of it."""
        if not (files := sorted(spool.outbox.iterdir())):
            return True
        sender, (title, host, port) = AE(self.ae_title), _DESTINATION.findall(self.send_to)[0]
        sender.connection_timeout = 10
        for kind in (sop_class.EnhancedSRStorage, sop_class.SegmentationStorage):  # type: ignore[attr-defined]
            sender.add_requested_context(kind, [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
        association, sent = sender.associate(host, int(port), ae_title=title), 0
        if not association.is_established:
            log(f"{title} cannot be reached, or refuses the association. {len(files)} result(s) wait.")
            return False
        try:
            for file in files:
                # A newer result has replaced the file, its SOP class is not accepted, or the association has ended.
                with suppress(FileNotFoundError, ValueError, RuntimeError):
                    status = association.send_c_store(pydicom.dcmread(file))
                    if "Status" in status and code_to_category(status.Status) in ("Success", "Warning"):
                        file.unlink()
                        sent += 1
        finally:
            association.release()
        log(f"{title} took {sent} result(s), and {len(files) - sent} wait.")
        return sent == len(files)


def _repeat(step: Callable[[], bool], stopped: threading.Event) -> None:
    """Call `step` until stopped. After each failure in a row, wait twice as long, up to 12 times `RETRY_SECONDS`."""
    failures = 0
    while not stopped.wait(RETRY_SECONDS * min(2 ** (failures - 1), 12) if failures else POLL_SECONDS):
        try:
            failures = 0 if step() else failures + 1
        except Exception as error:  # such as a full disk, or a host name that does not resolve
            log_failure("The receiver will try again. A step", error)
            failures += 1


def _store(event: evt.Event, spool: Spool) -> int:
    """The status of a C-STORE, which is success only once the image is on the disk."""
    image = event.dataset
    if "PixelData" not in image or image.get("Modality") == "SEG":
        return SUCCESS  # no part of a scan. If it counted, a result that the archive routes back would start a loop
    uids = [str(image.get(f"{level}InstanceUID") or "") for level in ("Study", "Series", "SOP")]
    if not all(uids):
        return CANNOT_UNDERSTAND
    try:
        spool.store(uids[0], uids[1], uids[2], event.encoded_dataset())
    except (OSError, InputError) as error:
        log_failure("An image was refused. Writing it to the spool", error)
        return OUT_OF_RESOURCES
    return SUCCESS


def _score(jobs: Sequence[Job], spool: Spool, study: str, out: Path) -> list[Line]:
    """A study's rows. Each one's SR or SEG is written to `out`; for a withheld CT scan, an SR with only the reason."""
    folder, notes = spool.images / study, [SCORED_AGAIN] if spool.scored_images(study) else []
    rows = list_scans([folder])
    if spool.lacks_removed_images(study):
        rows = [{**row, REFUSAL: INCOMPLETE} for row in rows]
    columns, lines = table_columns(jobs, rows, with_model=True), []

    def without_paths(text: str) -> str:
        for job in jobs:
            text = text.replace(f"For {job.model}:", f"For {public_name(job.model)}:")
        return text.replace(str(folder), "The study").replace(HOW_TO_FORCE, "").strip()

    for number, (row, job, result) in enumerate(route(jobs, rows)):
        path, result.notes = out / f"{number}.dcm", [*map(without_paths, result.notes), *notes]
        if job and job.save and not result.error:
            try:
                job.save(result, row, path)
            except VolumeError as error:
                result = replace(result, error=str(error))
        if result.error:
            result.error = without_paths(result.error)
            _save_reason(row, result, path, ", ".join(public_name(one.model) for one in ([job] if job else jobs)))
        lines.append(table_line(columns, row, job, result))
    return lines


def _save_reason(row: Row, result: Result, path: Path, model: str) -> None:
    scan: Any = scan_of({**row, "series": result.series or row.get("series")})
    with suppress(VolumeError):  # an SR must refer to a readable CT series. The spool has the reason in any case
        write_dicom_sr(scan, path, model=model, withheld=result.error, notes=result.notes)
