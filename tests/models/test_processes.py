"""Two real processes, each with a part of one batch."""

import os
import subprocess
import sys

import torch
from safetensors.torch import load_file, save_file
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests import tiny


def step(model, batch):
    loss = model(**batch, return_loss=True).loss
    loss.backward()
    return {"loss": loss.detach(), **tiny.gradients(getattr(model, "module", model))}


def test_two_processes_give_one_process_s_loss_and_gradients(phantoms, text_encoder, tmp_path, request):
    batches = {}
    for name in tiny.NAMES:
        rows = phantoms["train"].select(range(8)).map(lambda row, i: {"organ_mask": row["organ_mask"] * (i < 5)}, True)
        batches[name] = {
            key: value for key, value in tiny.batch(name, rows, text_encoder).items() if torch.is_tensor(value)
        }
        save_file({key: value.contiguous() for key, value in batches[name].items()}, tmp_path / name)
    command = [sys.executable, "-m", "tests.models.test_processes", str(tmp_path)]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    processes = [subprocess.Popen([*command, str(rank)], cwd=request.config.rootpath, env=loopback) for rank in (0, 1)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for name, batch in batches.items():
        expected = step(tiny.model(name, "vit", freeze_vision=False).eval(), batch)
        for rank in (0, 1):
            torch.testing.assert_close(load_file(tmp_path / f"{name}-{rank}"), expected, rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    folder, own = sys.argv[1], int(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=own, world_size=2)
    part = [slice(0, 5), slice(5, 8)][own]  # uneven, and the second has no organ mask
    for method in tiny.NAMES:
        wrapped = DistributedDataParallel(tiny.model(method, "vit", freeze_vision=False).eval())
        result = step(wrapped, {key: value[part] for key, value in load_file(f"{folder}/{method}").items()})
        save_file({key: value.contiguous() for key, value in result.items()}, f"{folder}/{method}-{own}")
    dist.destroy_process_group()
