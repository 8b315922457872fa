import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from ctvlp_cli.main import main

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
