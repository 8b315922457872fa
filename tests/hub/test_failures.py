"""What the real client libraries raise for a Hub that refuses or is down, and what the user then reads."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import BertConfig

from ctvlp import InputError
from ctvlp.conversion import RELEASES, convert
from ctvlp.data.cache.downloads import HubPath
from ctvlp.hub.bundles import WHOLE_MODEL, write_bundle
from ctvlp.models.backbones.text import load_text_config, load_text_encoder
from ctvlp.models.pretrained import load_tokenizer
from ctvlp_cli.checks import require_model

REPO = RELEASES.find("merlin").tokenizer_id
DOWNLOADS = {
    "prepare": lambda folder: HubPath(REPO, "main", "config.json").download(folder),
    "fetch": lambda folder: write_bundle({REPO: WHOLE_MODEL}, folder),
    "convert": lambda folder: convert("merlin", folder),
    "train": lambda folder: load_text_config(REPO),
}
THROUGH_XET = """
import sys
from pathlib import Path
from ctvlp.data.cache import downloads
downloads._PAUSES_S = (0, 0)
print(downloads.HubPath("lab/scans", "main", "scan").download(Path(sys.argv[1])).read_text())
"""


@pytest.mark.parametrize("command", DOWNLOADS)
@pytest.mark.parametrize(
    ("refusal", "remedy"),
    [
        ((403, "", "Enable access to gated repositories in your token settings"), "may read gated repos"),
        ((402, "EgressLimitReached", "You have used 2 TB of 2 TB this month"), "download allowance"),
    ],
)
def test_a_refusal_shows_its_cause_and_is_not_blamed_on_the_connection(
    command, refusal, remedy, hub, text_encoder, tmp_path
):
    hub.host(REPO, text_encoder)
    hub.refusals[REPO] = refusal
    with pytest.raises(InputError, match=rf"{refusal[0]}.*{refusal[2]}.*{remedy}") as raised:
        DOWNLOADS[command](tmp_path / "out")
    assert "connection" not in str(raised.value)


@pytest.mark.parametrize("command", ["prepare", "fetch", "train"])
def test_an_outage_is_waited_out(command, hub, text_encoder, tmp_path):
    hub.host(REPO, text_encoder)
    hub.faults["config.json"] = [503] * 2
    assert DOWNLOADS[command](tmp_path / "out") and not hub.faults["config.json"]


@pytest.mark.parametrize("outages", [2, 3])
def test_an_outage_of_xet_is_waited_out_or_named(outages, hub, tmp_path):
    """In a process of its own, since hf_xet reads its settings once."""
    hub.host("lab/scans", scan="voxels")
    hub.xet_outages = outages
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "0"}
    settings |= {"HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1", "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms"}
    command = [sys.executable, "-c", THROUGH_XET, tmp_path / "out"]
    ran = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120, check=False)
    assert any("reconstruction" in request for request in hub.requests), ran.stderr
    last = ran.stderr.splitlines()[-1]
    assert ran.stdout == "voxels\n" if outages == 2 else "DownloadError" in last and "503" in last, ran.stderr


def test_weights_from_the_hubs_conversion_load_offline_after_one_run(hub, text_encoder, monkeypatch):
    repo = hub.host("maker/old", text_encoder, **{"pytorch_model.bin": "x"})
    weights = repo.files().pop("model.safetensors")
    repo.branches["refs/pr/1"], repo.pull_request_by = repo.sha("main"), "SFconvertbot"
    repo.commit("refs/pr/1", repo.files() | {"model.safetensors": weights})

    def embeddings():
        return load_text_encoder("maker/old", load_text_config("maker/old")).get_input_embeddings().weight

    online = embeddings()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert embeddings().equal(online)
    for path in Path(constants.HF_HUB_CACHE).rglob("model.safetensors"):
        path.unlink()
    with pytest.raises(InputError, match="ctvlp fetch"):
        embeddings()


@pytest.mark.parametrize(("settings", "token"), [(None, "Lung"), ("{}", "Lung"), ('{"do_lower_case": true}', "lung")])
def test_a_cased_vocabulary_is_not_lower_cased_unless_its_makers_say_so(settings, token, tmp_path):
    BertConfig().save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nlung\nLung\nheart\n")
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(settings)
    load_tokenizer(tmp_path).save_pretrained(tmp_path / "saved")
    assert load_tokenizer(tmp_path).tokenize("Lung") == load_tokenizer(tmp_path / "saved").tokenize("Lung") == [token]


def test_a_command_asks_the_hub_before_it_refuses_a_model_s_name(hub, cli, text_encoder):
    hub.host("lab/model", text_encoder)
    hub.faults["config.json"] = [503]
    for _ in ("during an outage", "after it"):
        require_model("lab/model")
    ran = cli("classify", "runs/typo", "a.nii", "b.nii")
    assert (ran.code, "runs/typo: is neither a folder" in ran.stderr) == (2, True)
    assert sum("runs/typo" in request for request in hub.requests) == 1
