"""What FSDP does to a model, seen from inside a rank."""

import warnings
from datetime import timedelta

import pytest
import torch
from torch import distributed, nn

from reeltrain.core.errors import ReeltrainError
from reeltrain.families.wan.network import WanBlock
from reeltrain.model.blocks import wrap_blocks
from reeltrain.model.names import named_weights
from reeltrain.parallel.config import ParallelConfig
from reeltrain.parallel.launch import choose_backend, join
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import shard
from tests.support.ranks import ENVIRONMENT, assert_agree
from tests.support.runs import train

OFFLOADED = "parallel.offload_optimizer=true"


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ENVIRONMENT["GLOO_SOCKET_IFNAME"])


class Stack(nn.Module):
    """Its blocks return views, which it changes in place."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x).mul_(2)
        return x.square().sum()

    predict = forward


@pytest.mark.parametrize("keys", [["lora.rank=0"], ["lora.kind=dora"]])
def test_weights_that_are_kept_in_fp32_are_gathered_so(wan, clips, keys, tmp_path, monkeypatch):
    seen, forward = set(), WanBlock.forward

    def watched(block, *inputs):
        seen.update(name for name, weight in named_weights(block).items() if weight.dtype == torch.float32)
        return forward(block, *inputs)

    monkeypatch.setattr(WanBlock, "forward", watched)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*wrong gradients")
        train(wan, clips, tmp_path, *keys, OFFLOADED, "train.precision=bf16", "train.steps=2")
    magnitudes = {name for name in seen if "magnitude" in name}
    assert seen - magnitudes == {"scale_shift_table", "norm2.weight", "norm2.bias"}
    assert len(magnitudes) == (10 if "lora.kind=dora" in keys else 0)


def test_a_block_whose_output_is_changed_in_place_gets_the_right_gradients():
    plain, sharded, config = Stack(), Stack(), ParallelConfig(offload_optimizer=True)
    x = torch.randn(2, 3, 4)
    plain(x).backward()
    with join(config, "cpu") as world:
        wrap_blocks(sharded, list(sharded.blocks), compiled=False)
        shard(sharded, list(sharded.blocks), config, world, torch.float32)
        sharded(x).backward()
        found = [weight.grad.full_tensor() for weight in sharded.parameters()]
    torch.testing.assert_close(found, [weight.grad for weight in plain.parameters()])


def test_the_groups_of_a_hybrid_mesh_have_the_recipes_timeout(monkeypatch):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    timeouts, create = [], distributed.distributed_c10d._new_process_group_helper

    def watched(*arguments, timeout, **options):
        timeouts.append(timeout)
        return create(*arguments, timeout=timeout, **options)

    distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)  # the other ranks are not needed
    try:
        monkeypatch.setattr(distributed.distributed_c10d, "_new_process_group_helper", watched)
        model, config = Stack(), ParallelConfig(shard=2, timeout_minutes=120)
        shard(model, list(model.blocks), config, World(rank=1, size=4), torch.float32)
        mesh = next(model.parameters()).device_mesh
        members = [distributed.get_process_group_ranks(mesh.get_group(name)) for name in ("replicate", "shard")]
    finally:
        distributed.destroy_process_group()
    assert members == [[1, 3], [0, 1]]
    assert set(timeouts) == {timedelta(minutes=121)}


def test_offloading_needs_nothing_that_windows_lacks(wan, clips, tmp_path, monkeypatch):
    monkeypatch.delattr(distributed, "HashStore", raising=False)
    assert_agree(train(wan, clips, tmp_path / "offloaded", OFFLOADED), train(wan, clips, tmp_path / "plain"))
    monkeypatch.setattr("reeltrain.parallel.launch.find_device", lambda *_: torch.device("cuda", 0))
    with join(ParallelConfig(offload_optimizer=True), "cuda"):
        assert distributed.get_backend() == "gloo"


def test_offloading_says_what_to_do_when_gloo_does_not_start(wan, clips, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(ReeltrainError, match=r"offload_optimizer needs.*GLOO_SOCKET_IFNAME"):
        train(wan, clips, tmp_path, OFFLOADED)


def test_several_gpus_with_no_nccl_replicate_through_gloo_and_do_not_shard(monkeypatch, caplog):
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: False)
    assert choose_backend(ParallelConfig(), torch.device("cuda", 0)) == "gloo"
    assert "no NCCL" in caplog.text
    with pytest.raises(ReeltrainError, match="need NCCL"):
        choose_backend(ParallelConfig(shard=2), torch.device("cuda", 0))
