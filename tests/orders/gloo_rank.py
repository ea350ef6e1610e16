"""One real rank: python gloo_rank.py RANK RANKS FOLDER. It sums every array of FOLDER/inputs.npz that has its row."""

import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from torch import distributed

if __name__ == "__main__":
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    store = distributed.FileStore(str(folder / "store"), ranks)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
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
