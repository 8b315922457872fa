import pandas as pd
import pytest

from tests import tiny


@pytest.fixture
def table(phantom_manifest):
    frame = pd.read_csv(phantom_manifest, dtype=str).drop(columns="segmentation")
    return frame.assign(**{name: f"{phantom_manifest.parent}/" + frame[name] for name in ("volume", "organ_mask")})


@pytest.fixture
def train(cli, text_encoder, tmp_path, table):
    def run(*args, recipe="t3d", frame=table, out="out", **settings):
        frame.to_csv(tmp_path / "manifest.csv", index=False)
        sets = [] if "--from" in args else ["--preset", "small", *tiny.assignments(text_encoder, **settings)]
        return cli("train", recipe, "--data", tmp_path / "manifest.csv", "--out", tmp_path / out, *sets, *args)

    return run
