"""Real ranks: python gloo_ranks.py RANKS FOLDER. Each array of FOLDER/inputs.npz is summed by one process a row."""

import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from torch import distributed


def take_part(rank, ranks, folder):
    store = distributed.FileStore(str(folder / "store"), ranks)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60))
    groups = {size: distributed.new_group(list(range(size))) for size in range(2, ranks)}
    sums = {}
    for name, buffers in np.load(folder / "inputs.npz").items():
        if rank < len(buffers):
            tensor = torch.from_numpy(buffers[rank]).to(getattr(torch, name.split()[0]))
            distributed.all_reduce(tensor, group=groups.get(len(buffers)))
            sums[name] = tensor.to(torch.from_numpy(buffers).dtype).numpy()
    np.savez(folder / f"rank{rank}.npz", **sums)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    ranks, folder = int(sys.argv[1]), Path(sys.argv[2])
    # Forked ranks share one import of PyTorch, which takes longer than all their sums.
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=take_part, args=(rank, ranks, folder)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
