"""The DICOM receiver, with pynetdicom, DCMTK's storescu and Orthanc as its peers."""

import io
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pydicom
import pytest
import requests
from transformers import pipeline

from ctvlp.inference import load_model
from ctvlp.volumes import load_mask, load_volume
from tests.serving.studies import ACCESSION, NAME, PATIENT, write_study, zipped
from tests.stored import outputs
from tests.volumes.orthanc import free_port, running_orthanc, tool

pynetdicom = pytest.importorskip("pynetdicom")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")]

T3D, SEGMENTER, REPORTER = (str(outputs.FOLDER / name) for name in ("t3d", "ct_segmenter", "ct_reporter"))
HOST = "127.0.0.1"


def until(condition):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def send(port, images, title="SCANNER"):
    """Each image's status, or None if the association is refused."""
    images = [image if isinstance(image, pydicom.Dataset) else pydicom.dcmread(image) for image in images]
    sender = pynetdicom.AE(title)
    sender.add_requested_context(images[0].SOPClassUID, images[0].file_meta.TransferSyntaxUID)
    if not (association := sender.associate(HOST, port)).is_established:
        return None
    statuses = {association.send_c_store(image).Status for image in images}
    association.release()
    return statuses


def scores_in(document):
    """The measurements of an SR, in order."""
    return [float(element.value) for element in document.iterall() if element.keyword == "NumericValue"]


def texts_in(document):
    return "\n".join(element.value for element in document.iterall() if element.keyword == "TextValue").replace(
        "\r", ""
    )


def expected_scores(scan):
    return pytest.approx([one["score"] for one in pipeline("ct-zero-shot", T3D)(scan)], abs=2e-6)


class Site:
    """A receiver whose quiet period the test ends, and a destination that keeps what it is sent."""

    def __init__(self, spool, monkeypatch):
        from ctvlp.serving import receiver
        from ctvlp.serving.spool import Spool

        self.spool, self.received, self.status, self.is_quiet = spool, [], 0, False
        self.destination = pynetdicom.AE("PACS")
        self.destination.supported_contexts = pynetdicom.StoragePresentationContexts
        server = self.destination.start_server((HOST, 0), False, evt_handlers=[(pynetdicom.evt.EVT_C_STORE, self.take)])
        self.receiver = receiver.Receiver(["SCANNER"], f"PACS@{HOST}:{server.server_address[1]}", spool)
        monkeypatch.setattr(receiver, "RETRY_SECONDS", 0.05)
        monkeypatch.setattr(receiver, "POLL_SECONDS", 0.05)
        monkeypatch.setattr(Spool, "is_due", lambda *_: self.is_quiet)

    def take(self, event):
        self.received.append(pydicom.dcmread(io.BytesIO(event.encoded_dataset())))
        return self.status

    def running(self, jobs, **settings):
        return replace(self.receiver, **settings).running(jobs, HOST, 0)

    def settle(self):
        """Let what is pending be scored and sent, and give what the destination has got since the last call."""
        self.is_quiet = True
        until(lambda: not any(self.spool.glob("pending/*")) and not any(self.spool.glob("outbox/*")))
        self.is_quiet, received, self.received = False, self.received, []
        return received

    def rows(self):
        return [row for path in self.spool.glob("results/*") for row in json.loads(path.read_text())["rows"]]


@pytest.fixture
def site(tmp_path, monkeypatch):
    yield (site := Site(tmp_path / "spool", monkeypatch))
    site.destination.shutdown()


def jobs_of(*models):
    from ctvlp.serving.service import Service

    return Service({name: load_model(name) for name in models}).dicom_jobs()


@pytest.fixture(scope="module")
def jobs():
    return jobs_of(T3D)


def test_each_model_sends_its_sr_or_seg_for_named_senders_only(site, tmp_path):
    files = write_study(tmp_path / "ct")
    with site.running(jobs_of(T3D, REPORTER, SEGMENTER)) as port:
        assert (send(port, files, "STRANGER"), list(site.spool.glob("images/*"))) == (None, [])
        assert send(port, files) == {0}
        findings, draft, seg = site.settle()
    assert [path for path in (site.spool, *site.spool.rglob("*")) if path.stat().st_mode & 0o077] == []
    assert {(one.PatientID, one.StudyInstanceUID) for one in (findings, draft, seg)} == {(PATIENT, "1.2.3.1")}
    assert scores_in(findings) == expected_scores(tmp_path / "ct")
    assert pipeline("ct-report-generation", REPORTER)(tmp_path / "ct")[0]["generated_text"] in texts_in(draft)
    seg.save_as(tmp_path / "seg.dcm")
    mask = load_mask(tmp_path / "seg.dcm", like=load_volume(tmp_path / "ct"))
    assert (mask.array == pipeline("ct-segmentation", SEGMENTER)(tmp_path / "ct")["mask"].array).all()


def test_more_images_are_scored_again_and_an_echo_is_not(site, jobs, tmp_path):
    files = write_study(tmp_path / "ct")
    with site.running(jobs) as port:
        send(port, files[:10])
        (first,) = site.settle()
        send(port, files[10:])
        (second,) = site.settle()
        assert send(port, files) == send(port, [second]) == {0}  # as from an archive that routes every changed study
        assert site.settle() == []
    assert scores_in(first) != scores_in(second) == expected_scores(tmp_path / "ct")
    assert ["replaces" in texts_in(one) for one in (first, second)] == [False, True]


def test_a_result_is_dropped_if_an_image_arrives_while_it_is_made(site, jobs, tmp_path):
    files = write_study(tmp_path / "ct")
    late = [files.pop()]

    def save(*arguments):
        jobs[0].save(*arguments)
        while late:
            send(port, [late.pop()])

    with site.running([replace(jobs[0], save=save)]) as port:
        send(port, files)
        assert [scores_in(one) for one in site.settle()] == [expected_scores(tmp_path / "ct")]


def test_a_withheld_study_gets_its_reason_and_no_findings(site, jobs, tmp_path):
    with site.running(jobs) as port:
        send(port, write_study(tmp_path, blank=True) + write_study(tmp_path, 2, Modality="MR"))
        (notice,) = site.settle()
    assert (scores_in(notice), "no result" in notice.SeriesDescription) == ([], True)
    assert re.search("No result: The study: .*blank", texts_in(notice)) and str(tmp_path) not in str(notice)
    assert sorted(re.search("blank|not CT", row["error"])[0] for row in site.rows()) == ["blank", "not CT"]


def test_the_rest_of_a_series_is_not_scored_once_its_first_images_are_removed(site, jobs, tmp_path):
    files = write_study(tmp_path / "ct")
    with site.running(jobs, keep_hours=0) as port:
        for part, has_scores in ((files[:5], True), (files[5:], False), (files, True)):
            send(port, part)
            (document,) = site.settle()
            assert bool(scores_in(document)) == has_scores != ("Send the whole study again" in texts_in(document))
            until(lambda: not any(site.spool.glob("images/*")))


def test_nothing_is_lost_to_a_failed_model_or_a_refusing_destination(site, jobs, tmp_path):
    failures = [MemoryError()]

    def run(scans):
        if failures:
            raise failures.pop()
        return jobs[0].engine.run(scans)

    with site.running([replace(jobs[0], engine=replace(jobs[0].engine, run=run))]) as port:
        send(port, write_study(tmp_path / "ct"))
        site.status, site.is_quiet = 0xA700, True
        until(lambda: len(site.received) > 1)
        site.status = 0
        assert len({one.SOPInstanceUID for one in site.settle()}) == 1


def test_an_image_that_cannot_be_kept_is_not_acknowledged(site, jobs, tmp_path):
    with site.running(jobs) as port:
        assert send(port, write_study(tmp_path / "a", StudyInstanceUID=None, SeriesInstanceUID="1.2")[:1]) == {0xC000}
        (site.spool / "partial").rmdir()
        (site.spool / "partial").write_text("a file in the way")
        assert send(port, write_study(tmp_path / "b")[:1]) == {0xA700}


def test_a_study_waits_for_quiet_and_longer_after_each_failure(tmp_path, monkeypatch):
    from ctvlp.serving import spool as module

    def is_due_at(seconds):
        monkeypatch.setattr(module.time, "monotonic", lambda: seconds)
        return [spool.is_due(study, 60) for study in spool.last_change]

    spool = module.Spool(tmp_path)
    assert is_due_at(0) == []
    spool.store("study", "series", "1", b"")
    assert is_due_at(59) == [False]
    spool.store("study", "series", "2", b"")
    assert (is_due_at(118), is_due_at(119)) == ([False], [True])
    spool.begin(*spool.last_change)
    spool = module.Spool(tmp_path)  # as after a crash
    assert (is_due_at(181), is_due_at(182)) == ([False], [True])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"--sender": None}, "--sender"),
        ({"--sender": " "}, "no AE title"),
        ({"--send-to": f"{HOST}:104"}, "AE_TITLE@HOST:PORT"),
        ({"--dicom-port": None}, "--dicom-port"),
        ({"--spool": "."}, "is not a spool"),
        ({"--threshold": 2}, "between 0 and 1"),
    ],
)
def test_bad_settings_are_refused_at_the_start(cli, tmp_path, monkeypatch, change, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").touch()
    options = {"--dicom-port": 0, "--sender": "A", "--send-to": f"B@{HOST}:{free_port()}", "--spool": "spool"} | change
    ran = cli("serve", T3D, "--port", 0, *(part for pair in options.items() if pair[1] is not None for part in pair))
    assert (ran.code, cause in ran.stderr) == (2, True), ran.stderr


@contextmanager
def command(folder, *options):
    """`ctvlp serve` in a process of its own, with its address."""
    environment = os.environ | {"CTVLP_TOKEN": "secret", "TMPDIR": str(folder / "tmp")}
    arguments = [sys.executable, "-m", "ctvlp_cli", "serve", T3D, "--port", 0, "--spool", folder / "spool", *options]
    with (
        (folder / "stderr").open("a") as log,
        subprocess.Popen(map(str, arguments), stdout=subprocess.PIPE, stderr=log, env=environment, text=True) as server,
    ):
        try:
            yield server, server.stdout.readline().strip()
        finally:
            server.kill()


def test_from_storescu_and_orthanc_to_an_sr_past_a_kill_and_an_outage(tmp_path):
    storescu = Path(tool("dcmdump", "dcmtk")).with_name("storescu")  # pynetdicom installs another of that name
    port, orthanc_port = free_port(), free_port()
    options = ["--dicom-port", port, "--send-to", f"ORTHANC@{HOST}:{orthanc_port}"]
    options += ["--sender", "STORESCU", "--sender", "ORTHANC"]
    first, second = write_study(tmp_path / "first"), write_study(tmp_path / "second", 2, offset=100)
    write_study(tmp_path / PATIENT, 3, blank=True)
    (tmp_path / "tmp").mkdir()

    with command(tmp_path, *options) as (server, address), requests.Session() as client:
        assert {one.laddr.ip for one in psutil.Process(server.pid).net_connections()} == {HOST}
        client.trust_env, client.headers["Authorization"] = False, "Bearer secret"
        scan = f"{PATIENT}.zip", zipped(tmp_path / PATIENT).read_bytes()
        assert "blank" in client.post(f"{address}/classify", files={"scan": scan}).json()[0]["error"]
        subprocess.run([storescu, "-aet", "STORESCU", HOST, str(port), *first], check=True)
        assert any(tmp_path.glob("tmp/ctvlp-uploads-*"))
    until(lambda: not any(tmp_path.glob("tmp/ctvlp-uploads-*")))

    with command(tmp_path, *options, "--quiet-seconds", 2) as (server, _):
        until(lambda: "cannot be reached" in (tmp_path / "stderr").read_text())
        modalities = {"ctvlp": ["CTVLP", HOST, port]}
        with running_orthanc(tmp_path, DicomPort=orthanc_port, DicomModalities=modalities) as orthanc:
            (study,) = {orthanc("/instances", path.read_bytes())["ParentStudy"] for path in second}
            orthanc("/modalities/ctvlp/store", study.encode())

            def reports():
                query = json.dumps({"Level": "Instance", "Query": {"Modality": "SR"}}).encode()
                files = (orthanc(f"/instances/{one}/file") for one in orthanc("/tools/find", query))
                found = {one.StudyInstanceUID: one for one in map(pydicom.dcmread, map(io.BytesIO, files))}
                return len(found) == 2 and found

            found = until(reports)
            assert len(orthanc(f"/studies/{study}/series")) == 2
            server.terminate()
            assert server.wait(60) == 0
    assert scores_in(found["1.2.3.1"]) == expected_scores(tmp_path / "first")
    assert scores_in(found["1.2.3.2"]) == expected_scores(tmp_path / "second")
    log = (tmp_path / "stderr").read_text()
    assert "POST /classify 200" in log
    assert [word for word in (PATIENT, NAME, ACCESSION, "1.2.3.", "20200101", "secret") if word in log] == []
