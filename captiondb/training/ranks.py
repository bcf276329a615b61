"""Which share of the data is this process's, and who has the others."""

import os
import sys
from typing import Any, NamedTuple

import torch.distributed as dist

from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_int

# The usual names of a device mesh's dimensions.
_DATA_PARALLEL = "dp", "ddp", "fsdp", "data", "replicate", "shard", "batch"  # or a start of one
_MODEL_PARALLEL = "tp", "cp", "sp", "pp", "tensor_parallel", "context_parallel", "model"


class Group(NamedTuple):
    """The ranks that share out the data."""

    members: list[int]  # by their numbers in the whole job
    process_group: Any  # whose timeout applies

    @property
    def rank(self) -> int:
        return self.members.index(dist.get_rank())


class Ranks:
    """A loader's `rank`, `world_size` and `group`.

    Their defaults are looked up on use: a trainer may start its process group after the loader is
    made.
    """

    def __init__(self, rank: int | None, world_size: int | None, group: Any) -> None:
        self._rank = None if rank is None else check_int("rank", rank, 0)
        self._world_size = None if world_size is None else check_int("world_size", world_size, 1)
        self._group = group
        if group is not None:
            if (rank, world_size) != (None, None):
                raise UsageError("group sets the rank and world_size: give it or them, not both")
            self.group()
        if rank is not None and world_size is not None:
            self.share()

    def arguments(self) -> dict[str, Any]:
        """For a repr. Those left at their defaults are None."""
        return {"rank": self._rank, "world_size": self._world_size, "group": self._group}

    @property
    def _is_settled(self) -> bool:
        """Whether the arguments alone say which share this is."""
        return self._world_size == 1 or None not in (self._rank, self._world_size)

    def group(self) -> Group | None:
        """None if the user has said which share this is, or if there is no process group."""
        if self._is_settled or not (self._group is not None or is_distributed()):
            return None
        if self._group is None:
            return Group(
                _accelerate_members() or list(range(dist.get_world_size())), dist.group.WORLD
            )
        if isinstance(self._group, dist.ProcessGroup):
            return Group(dist.get_process_group_ranks(self._group), self._group)
        if hasattr(self._group, "mesh_dim_names"):
            return Group(_mesh_members(self._group), dist.group.WORLD)
        raise TypeError(
            f"group must be this rank's process group or DeviceMesh, not {self._group!r}"
        )

    def share(self) -> tuple[int, int]:
        """This rank's number, and the count of ranks."""
        if self._is_settled:
            rank, world_size = self._rank or 0, self._world_size or 1
            if rank >= world_size:
                raise UsageError(f"rank must be below world_size ({world_size}), not {rank}")
            return rank, world_size
        group = self.group()
        rank, world_size = (0, 1) if group is None else (group.rank, len(group.members))
        if self._rank not in (None, rank) or self._world_size not in (None, world_size):
            given = "rank" if self._world_size is None else "world_size"
            actual = f"this is rank {rank} of {world_size} in torch.distributed"
            if group is None:
                actual = "torch.distributed is not running"
            raise UsageError(
                f"{given}={self.arguments()[given]} was given alone, but {actual}. Give both rank "
                "and world_size, or neither. Under tensor or context parallelism, give group."
            )
        return rank, world_size

    def check_started(self) -> None:
        """At the first batch, when a launcher's ranks must have found each other."""
        launched = os.environ.get("WORLD_SIZE", "")
        if not self._is_settled and not is_distributed() and launched not in ("", "0", "1"):
            raise UsageError(
                f"WORLD_SIZE is {launched}, but there is no process group, so every rank would get "
                "all of the data. Call torch.distributed.init_process_group before the first "
                "batch, or give rank and world_size. To read it all here, give world_size=1."
            )


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def _accelerate_members() -> list[int] | None:
    """None unless Accelerate is running with several ranks for one copy of the model."""
    module = sys.modules.get("accelerate.state")
    state = {} if module is None else module.AcceleratorState._shared_state
    if (mesh := state.get("ds_device_mesh")) is not None:  # DeepSpeed's has only "tp".
        return list(range(dist.get_rank() % mesh.size(), dist.get_world_size(), mesh.size()))
    mesh = state.get("device_mesh")
    return None if mesh is None else _mesh_members(mesh)


def _mesh_members(mesh: Any) -> list[int]:
    """The ranks that differ from this one only along the data-parallel dimensions."""
    place, names = mesh.get_coordinate(), mesh.mesh_dim_names or [""] * mesh.ndim
    if place is None:
        raise UsageError(f"Rank {dist.get_rank()} is not in the group {mesh!r}. Give it its own.")
    index = []
    for name, at in zip(names, place, strict=True):
        if name in _MODEL_PARALLEL:
            index.append(at)
        elif mesh.ndim == 1 or (name.startswith(_DATA_PARALLEL) and not name.endswith("cp")):
            index.append(slice(None))
        else:
            raise UsageError(
                f"It cannot be told which dimensions of {mesh!r} share out the data. Give group "
                "that part alone, as in mesh['dp'] or mesh.get_group(0)."
            )
    members: list[int] = mesh.mesh[tuple(index)].flatten().tolist()
    return members
