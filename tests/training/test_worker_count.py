import os

import pytest

from captiondb import Loader
from captiondb.runtime import environment
from captiondb.training.workers import default_workers
from tests.training.support import dataset_of


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets the cores that the process may run on, its variables and its cgroups' files."""

    def arrange(allowed, variables="", membership="0::/", files=()):
        for name in [name for name in os.environ if "SLURM" in name or "WORLD_SIZE" in name]:
            monkeypatch.delenv(name)
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
        for name, text in {"membership": membership, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(environment, "MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(environment, "CGROUPS", tmp_path)

    return arrange


SRUN = "SLURM_PROCID=3 SLURM_NTASKS=8 LOCAL_WORLD_SIZE=8"


@pytest.mark.parametrize(
    ("allowed", "variables", "expected"),
    [
        (12, "", 12),
        (128, "", 16),
        (48, "LOCAL_WORLD_SIZE=8", 6),
        (2, "LOCAL_WORLD_SIZE=8", 1),
        (10, f"{SRUN} SLURM_CPUS_PER_TASK=10 SLURM_CPUS_ON_NODE=80", 10),
        (10, f"{SRUN} SLURM_CPUS_ON_NODE=80", 10),
        (80, f"{SRUN} SLURM_CPUS_PER_TASK=10", 10),  # with --cpu-bind=none
        (80, f"{SRUN} SLURM_CPUS_ON_NODE=80", 10),
        # srun torchrun, on two nodes
        (80, f"{SRUN} SLURM_NTASKS=2 WORLD_SIZE=16 SLURM_CPUS_PER_TASK=80", 10),
    ],
)
def test_a_rank_takes_its_share_of_the_cores(machine, allowed, variables, expected):
    machine(allowed, variables)
    assert default_workers()[0] == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 12),
        ("0::/", {"cpu.max": "350000 100000"}, 4),
        ("0::/pod/app", {"pod/cpu.max": "600000 100000", "pod/app/cpu.max": "max 100000"}, 6),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 12),
    ],
)
def test_a_containers_quota_limits_the_cores(machine, membership, files, expected):
    machine(12, "LOCAL_WORLD_SIZE=2", membership, files)
    assert (environment.usable_cores(), default_workers()[0]) == (expected, expected // 2)


def test_the_choice_is_logged_once(machine, small_file, logs):
    machine(12, files={"cpu.max": "200000 100000"})
    loader = Loader(dataset_of(small_file), 40)
    list(loader), list(loader), list(Loader(loader.dataset, 40, num_workers=1))
    assert [line for line in logs if "num_workers" in line] == [
        "The Loader uses num_workers=2 (threads), as the container has a quota of 2 cores."
    ]
