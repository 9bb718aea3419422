"""An unmarked test that starts four ranks.

pytest benchmarks/torchrun --fitcheck-body --fitcheck-target=4xt4,4xa100-40gb
"""

import subprocess
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs four GPUs")
def test_fsdp_training():
    script = Path(__file__).with_name("train_fsdp.py")
    subprocess.run(["torchrun", "--standalone", "--nproc-per-node=4", script], check=True)
