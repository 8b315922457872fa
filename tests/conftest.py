import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

import ctvlp
from ctvlp.demo.cohort import write_cohort
from ctvlp.training import load_recipe, train
from ctvlp_cli.main import main
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real scans and labels."""
    if not os.environ.get("CTVLP_TEST_DATA"):
        pytest.skip("CTVLP_TEST_DATA is unset")
    return Path(os.environ["CTVLP_TEST_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTVLP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@dataclass
class Ran:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli(capsys):
    """Run `ctvlp ARGS...` in this process."""

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args])
        return Ran(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def phantom_manifest(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("phantoms"), 30)


@pytest.fixture(scope="session")
def phantoms(phantom_manifest):
    return ctvlp.load_studies(phantom_manifest)


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    return tiny.save_text_encoder(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, phantom_manifest, text_encoder, private_cache):
    """The folder of a tiny T3D after three steps on phantoms."""
    folder = tmp_path_factory.mktemp("trained") / "model"
    train(load_recipe("t3d", "small", tiny.assignments(text_encoder)[1::2]), [phantom_manifest], folder)
    return folder
