"""A batch takes the way that docs/code-map.md describes."""

import re
import sys
from pathlib import Path

import ctvlp
from ctvlp import training
from tests import tiny

SOURCE = Path(ctvlp.__file__).parent


def test_a_batch_enters_the_ten_files_of_the_code_map_in_their_order(phantom_manifest, text_encoder, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "code-map.md").read_text()
    stages = [(str(SOURCE / file), name) for file, name in re.findall(r"^\| `(\S+\.py)` \| `(\S+)` \|", page, re.M)]
    recipe = training.load_recipe("t3d", "small", tiny.assignments(text_encoder)[1::2])
    args = training.training_arguments(recipe.trainer_settings, tmp_path)
    job, _ = training.build_run(recipe, args, [phantom_manifest], None)
    called = {}

    sys.setprofile(lambda frame, *_: called.setdefault((frame.f_code.co_filename, frame.f_code.co_qualname)))
    try:
        rows = ctvlp.load_studies(phantom_manifest)["train"]
        job.model(**next(iter(training.training_batches(rows, job.collator(), args))))
    finally:
        sys.setprofile(None)

    assert [stage for stage in called if stage in stages] == stages
    assert len({file for file, _ in stages}) == len(stages) == 10
