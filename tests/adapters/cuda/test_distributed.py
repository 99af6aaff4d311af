"""A process group of one, as programs for several GPUs make it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mps_sim


@pytest.fixture
def group():
    assert dist.is_nccl_available()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
    yield
    dist.destroy_process_group()


def test_collectives_copy_their_input_and_never_wait(group, simulate):
    x = torch.arange(4.0).cuda()
    outs = [torch.zeros(4).cuda() for _ in range(8)]
    with mps_sim.count() as counts:
        dist.all_reduce(x, op=dist.ReduceOp.AVG)
        dist.broadcast(x, src=0, group=dist.new_group([0], backend="nccl"))
        dist.reduce(x, 0)
        dist.barrier(device_ids=[0])
        dist.all_gather([outs[0]], x)
        dist.all_gather_into_tensor(outs[1].view(1, 4), x)
        dist.gather(x, [outs[2]])
        dist.scatter(outs[3], [x])
        dist.reduce_scatter(outs[4], [x])
        dist.reduce_scatter_tensor(outs[5], x)
        dist.all_to_all([outs[6]], [x])
        assert dist.all_to_all_single(outs[7], x, async_op=True).get_future().wait()[0] is outs[7]
    assert not counts["sync"]
    assert torch.stack([x, *outs]).tolist() == [[0, 1, 2, 3]] * 9
    with pytest.raises(ValueError, match="group of one"):
        dist.all_gather([outs[0], outs[1]], x)


def test_objects_and_cpu_tensors_are_gathered_too(group):
    gathered, total = [None], torch.ones(2)
    dist.all_gather_object(gathered, {"loss": 1.5})
    dist.all_reduce(total)
    assert (gathered, total.tolist(), dist.get_rank(), dist.get_world_size()) == ([{"loss": 1.5}], [1, 1], 0, 1)


def test_distributed_data_parallel_trains_as_its_module_does(group):
    reference, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), torch.randn(8, 3)
    module = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)).cuda()
    parallel = DistributedDataParallel(module, device_ids=[0], output_device=0, find_unused_parameters=True)
    with parallel.no_sync():
        parallel(x).square().sum().backward()
    parallel(x).square().sum().backward()
    for _ in range(2):
        reference(x).square().sum().backward()
    grads = [[parameter.grad for parameter in each.parameters()] for each in (parallel, reference)]
    torch.testing.assert_close(*grads, check_device=False)
    assert list(parallel.state_dict()) == [f"module.{name}" for name in reference.state_dict()]
    torch.testing.assert_close(copy.deepcopy(parallel).eval()(x).cpu(), reference.eval()(x))


def test_several_processes_are_refused_before_they_wait_for_each_other():
    with pytest.raises(NotImplementedError, match=r"several processes.*a Mac has one GPU"):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)


def test_join_has_nobody_to_wait_for(group):
    model = DistributedDataParallel(nn.Linear(2, 1).cuda(), device_ids=[0])
    with model.join():
        model(torch.ones(3, 2)).sum().backward()
    assert model.module.weight.grad.tolist() == [[3, 3]]
