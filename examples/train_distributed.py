"""Train one compiled model in several processes, with a GPU each if there are any.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py [--fsdp]
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.norm = nn.InstanceNorm1d(4, affine=True)

    def forward(self, x):
        for layer in self.layers:
            x = x + nn.functional.gelu(self.norm(layer(x)))
        return x


def join():
    """Meet the other processes that torchrun has started, and return this one's device."""
    if not torch.cuda.is_available():
        distributed.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    distributed.init_process_group("nccl", device_id=device)
    return device


def train(device, fsdp=False, backend="refuse", steps=5, width=512):
    """Returns the model and this process's losses."""
    torch.manual_seed(0)
    model = Model(width).to(device)
    if fsdp:
        model.compile(backend=backend)
        run = fully_shard(model)
    else:
        # The graph is cut at each bucket of gradients, which travels while the next is computed.
        replicated = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        run = torch.compile(replicated, backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    torch.manual_seed(1 + distributed.get_rank())  # each process has data of its own
    x, losses = torch.randn(8, 4, width, device=device), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(run(x), x.relu())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true", help="shard the weights between processes")
    options = parser.parse_args()
    _, losses = train(join(), options.fsdp)
    print(f"rank {distributed.get_rank()}: loss {losses[0]:.4f}, then {losses[-1]:.4f}")
    distributed.destroy_process_group()
