from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers import Trainer, TrainingArguments

from ctvlp.training.loop.loader import TrainingShards, evaluation_shards
from ctvlp.training.loop.logs import Meter
from ctvlp.training.loop.trainer import StudyTrainer
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")


def processes(world, size, passes=1):
    shared = {"seed": 0, "train_batch_size": 1, "eval_batch_size": 1, "gradient_accumulation_steps": passes}
    return [SimpleNamespace(global_batch_size=size, world_size=world, process_index=r, **shared) for r in range(world)]


def batches(shares_by_process):
    return [[row for shard in shards for row in shard.rows] for shards in zip(*shares_by_process, strict=True)]


@given(st.integers(1, 700), st.sampled_from([7, 220, 256]), st.integers(1, 64), st.integers(1, 3))
def test_a_step_holds_the_same_studies_on_any_number_of_processes(count, size, world, passes):
    assume(min(count, size) >= world * passes)
    order = torch.utils.data.SubsetRandomSampler(range(count))  # it has no seed of its own
    alone = batches([TrainingShards(order, *processes(1, size))])
    samplers = [TrainingShards(order, args) for args in processes(world, size, passes)]
    shards = [list(sampler) for sampler in samplers]
    assert {len(own) for own in shards} == {len(samplers[0])} == {len(alone) * passes}
    assert [row for batch in batches(shards) for row in batch] == [row for batch in alone for row in batch]
    assert {len(batch) for batch in alone} == {min(size, count)}
    sizes = [len(shard.rows) for own in shards for shard in own]
    assert 1 <= min(sizes) >= max(sizes) - 1
    assert sum(shard.weight for own in shards for shard in own) == pytest.approx(len(sizes))


@given(st.integers(1, 600), st.sampled_from([64, 220]), st.integers(1, 64))
def test_validation_takes_each_row_once_and_leaves_no_process_idle(count, size, world):
    shards = [evaluation_shards(count, args) for args in processes(world, size)]
    rows = [row for batch in batches(shards) for row in batch]
    assert rows == list(range(count)) * (1 if count >= world else len(rows) // count)
    assert all(shard.rows for own in shards for shard in own)


def test_one_process_draws_the_batches_of_a_plain_trainer(tmp_path):
    args = TrainingArguments(
        tmp_path, per_device_train_batch_size=4, dataloader_drop_last=True, use_cpu=True, remove_unused_columns=False
    )
    drawn = []
    for kind in (Trainer, StudyTrainer):
        loader = kind(tiny.model("ct_clip"), args, lambda rows: {"rows": rows}, list(range(14))).get_train_dataloader()
        loader.set_epoch(3)
        drawn.append([batch["rows"] for batch in loader])
    assert drawn[0] == drawn[1] != [list(range(start, start + 4)) for start in (0, 4, 8)]


def test_speed_and_waiting_leave_out_what_happens_between_steps(monkeypatch):
    clock = iter([0, 10, 11, 14, 100, 101, 104, 200])
    monkeypatch.setattr("ctvlp.training.loop.logs.time", SimpleNamespace(perf_counter=lambda: next(clock)))
    meter = Meter()
    for loss in (1.0, 3.0):
        with meter.waiting():
            pass
        meter.add(6, {"losses": {"global": torch.tensor(loss)}}, 1.0)
        meter.on_step_end()
    assert meter.read() == {"loss/global": 2, "speed/pairs_per_second": 1.5, "speed/data_wait_share": 0.25}
