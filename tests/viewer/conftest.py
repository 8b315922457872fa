from importlib.util import find_spec

import pytest

from tests.viewer.browsing import CHROMIUM, FLAGS


@pytest.fixture(autouse=True, scope="module")
def extra():
    if not all(map(find_spec, ("fastapi", "ipyniivue", "uvicorn"))):
        pytest.skip("the `view` extra is not installed")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH, and CTVLP_CHROMIUM is unset")
    with playwright.sync_playwright() as run, run.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as browser:
        yield browser
