"""Training and inference on a pretend GPU, offline and in bf16."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch can have only one kind of accelerator")
def test_everything_keeps_a_gpu_s_rules(tmp_path):
    """To run some of them: HF_HUB_OFFLINE=1 python -m pytest -p tests.device.pretend tests/device/cases.py -k NAME"""
    command = [sys.executable, "-m", "pytest", "-p", "tests.device.pretend", "tests/device/cases.py", "--tb=short"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "OMP_NUM_THREADS": "1"}
    command += [f"--basetemp={tmp_path / 'runs'}", "-p", "no:cacheprovider"]
    ran = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=1200)
    assert ran.returncode == 0, ran.stdout[-20000:] + ran.stderr[-2000:]
