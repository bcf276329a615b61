"""The default number of a loader's workers: this rank's share of the cores."""

import os

import torch

from captiondb.runtime.cores import allowed_cores, cpu_quota
from captiondb.training.ranks import is_distributed

_MOST = 16


def default_workers() -> tuple[int, str]:
    """The number, and the reason for it in words."""
    ranks, cores = _ranks_here(), allowed_cores()
    shared = f", shared by {ranks} ranks" if ranks > 1 else ""
    if _is_slurm_task():
        # SLURM usually binds each task to its own cores, but can be told not to.
        on_node = _number("SLURM_CPUS_ON_NODE") // ranks
        share = min(cores, _number("SLURM_CPUS_PER_TASK") or on_node or cores)
        choices = [(share, f"SLURM gives this task {share} cores")]
    else:
        choices = [(cores // ranks, f"there are {cores} cores{shared}")]
    if quota := cpu_quota():
        choices.append((quota // ranks, f"the container has a quota of {quota} cores{shared}"))
    choices.append((_MOST, f"the default is at most {_MOST}"))
    count, reason = min(choices, key=lambda choice: choice[0])
    return max(count, 1), reason


def _number(variable: str) -> int:
    """0 if it is not set to one."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _world_size() -> int:
    return torch.distributed.get_world_size() if is_distributed() else 1


def _is_slurm_task() -> bool:
    """Whether each rank is a task of its own. Under `srun torchrun`, a task holds several."""
    ranks = max(_world_size(), _number("WORLD_SIZE"), _number("LOCAL_WORLD_SIZE"))
    return "SLURM_PROCID" in os.environ and max(_number("SLURM_NTASKS"), 1) >= ranks


def _ranks_here() -> int:
    """torchrun and SLURM say how many ranks share this machine. Lightning's launcher does not."""
    if ranks := _number("LOCAL_WORLD_SIZE"):
        return ranks
    if (world_size := _world_size()) == 1:
        return 1
    if _is_slurm_task() and (nodes := _number("SLURM_NNODES")):
        return -(-world_size // nodes)
    return min(world_size, torch.cuda.device_count() or world_size)
