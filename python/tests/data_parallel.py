"""Trains on each rank's share of the batches, under `torchrun`, and saves the weights."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import opdock.torch


def sharded(model):
    fully_shard(model, mesh=dist.init_device_mesh("opdock", (dist.get_world_size(),)))
    return model


def train(device, rank=0, ranks=1, share=nn.parallel.DistributedDataParallel):
    torch.manual_seed(0)
    batches = torch.randn(4, 8, 6), torch.randn(4, 8, 2)
    # Only the first rank starts from the weights that count.
    torch.manual_seed(0 if share is sharded else rank)
    model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 2)).to(
        device
    )
    shared = share(model) if ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for inputs, targets in zip(
        *(own.chunk(ranks, 1)[rank].to(device) for own in batches), strict=True
    ):
        optimizer.zero_grad()
        nn.functional.mse_loss(shared(inputs), targets).backward()
        optimizer.step()
    weights = model.state_dict().items()
    return {
        name: (it.full_tensor() if isinstance(it, DTensor) else it).cpu() for name, it in weights
    }


def collectives(device, rank):
    def mine():
        return torch.tensor([rank + 1.0, 10.0 * (rank + 1)], device=device)

    summed, sent, gathered = mine(), mine(), [mine(), mine()]
    dist.all_reduce(summed, async_op=True).wait()
    dist.all_gather(gathered, mine())
    dist.send(sent, 1) if rank == 0 else dist.recv(sent, 0)
    swapped, traded = mine(), mine()
    # Neither rank could go on if receiving blocked.
    for work in [dist.irecv(swapped, 1 - rank), dist.isend(mine(), 1 - rank)]:
        work.wait()
    dist.all_to_all_single(traded, mine())
    assert (swapped.tolist(), traded.tolist()) == [([2, 20], [1, 2]), ([1, 10], [10, 20])][rank]
    objects = [None, None]
    dist.all_gather_object(objects, f"rank {rank}")
    dist.barrier()
    return summed.tolist(), torch.cat(gathered).tolist(), sent.tolist(), objects


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, device = dist.get_rank(), opdock.torch.device("cpu")
    with opdock.strict():
        results = train(device, rank, dist.get_world_size()), collectives(device, rank)
        torch.testing.assert_close(train(device, rank, dist.get_world_size(), sharded), results[0])
    torch.save(results, f"{sys.argv[1]}/{rank}.pt")
    dist.destroy_process_group()
