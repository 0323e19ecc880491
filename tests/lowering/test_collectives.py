"""One rank of a tensor-parallel program, exported and run as four of XLA's replicas."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.testing._internal.distributed.fake_pg import FakeStore

import bridge

REPLICAS = """
import sys
import jax, numpy as np
from jaxlib import xla_client

jax.config.update("jax_num_cpu_devices", 4)
devices, options = jax.devices("cpu"), xla_client.CompileOptions()
options.num_replicas = 4
options.device_assignment = xla_client.DeviceAssignment.create(np.arange(4)[:, None])
artifact = open(sys.argv[1], "rb").read()
loaded = devices[0].client.compile_and_load(artifact, xla_client.DeviceList(tuple(devices)), options)
sharding = jax.NamedSharding(jax.make_mesh((4,), ("rank",)), jax.P("rank"))
inputs = [jax.device_put(np.concatenate(x), sharding) for x in np.load(sys.argv[2]).values()]
np.savez(sys.argv[2], *map(np.stack, loaded.execute_sharded(inputs).disassemble_into_single_device_arrays()))
"""


@pytest.fixture
def world():
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_tensor_parallel_mlp_gives_one_devices_result(world, tmp_path):
    pair = dist.new_group([0, 2])

    def rank(rows, up, down):
        partial = (collectives.all_gather_tensor(rows, 0, world) @ up).relu() @ down
        return (
            collectives.all_reduce(partial, "sum", world),
            collectives.reduce_scatter_tensor(partial, "avg", 0, world),
            collectives.all_to_all_single(rows.T.contiguous(), None, None, world),
            collectives.all_reduce(rows, "max", pair),
        )

    x, up, down = torch.randn(8, 4), torch.randn(4, 12), torch.randn(12, 5)
    shards = [torch.stack(parts) for parts in (x.chunk(4), up.chunk(4, 1), down.chunk(4))]
    exported = bridge.export(rank, [shard[0] for shard in shards])
    assert all(
        f"stablehlo.{name}" in exported.mlir() for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    )
    (tmp_path / "rank.mlirbc").write_bytes(exported.bytecode("1.8.0"))
    np.savez(tmp_path / "data.npz", *(shard.numpy() for shard in shards))
    subprocess.run([sys.executable, "-c", REPLICAS, tmp_path / "rank.mlirbc", tmp_path / "data.npz"], check=True)
    whole, rows = (x @ up).relu() @ down, shards[0]
    expected = whole.expand(4, -1, -1), whole.view(4, 2, 5) / 4, rows.permute(2, 0, 1), rows.maximum(rows.roll(2, 0))
    torch.testing.assert_close(tuple(map(torch.from_numpy, np.load(tmp_path / "data.npz").values())), expected)
    for target in ("cpu", "xla"):
        with pytest.raises(bridge.BridgeError, match="needs 4 replicas"):
            exported.compile(target)


def test_parts_of_different_sizes_are_refused(world):
    with pytest.raises(bridge.BridgeError, match="parts of one size"):
        bridge.export(lambda x: collectives.all_to_all_single(x, [1, 1, 1, 1], [2, 0, 1, 1], world), (torch.ones(4),))
