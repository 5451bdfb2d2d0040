import pytest
import torch

from helpers import ROOT, python
from regard.distributed import ring_attention


@pytest.mark.slow
def test_up_to_four_ranks_match_one_process_refuse_together_and_outlive_a_death():
    launcher = "-m torch.distributed.run --nproc-per-node=4 --rdzv-backend=c10d "
    launcher += "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    result = python(*launcher.split(), ROOT / "tests/python/ring_ranks.py", GLOO_SOCKET_IFNAME="lo")
    assert (result.returncode, result.stdout) == (0, "done\n" * 3), result.stderr


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        ring_attention(*torch.ones(3, 4, 4))
