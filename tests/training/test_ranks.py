"""Real ranks that agree, and that do not."""

import time
from itertools import islice

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from captiondb import Loader
from tests.training.gloo import on_ranks
from tests.training.support import dataset_of, samples

IDS = list(range(100, 140))


def own_loader(dataset, size, **options):
    return Loader(dataset, size, num_workers=1, **options)


def stock_loader(dataset, size, workers=0, **options):
    sampler = dataset.batch_sampler(size, **options)
    return DataLoader(dataset, batch_sampler=sampler, num_workers=workers)


def stock_with_workers(dataset, size, **options):
    return stock_loader(dataset, size, workers=2, **options)


ANY_LOADER = pytest.mark.parametrize("make", [own_loader, stock_loader, stock_with_workers])


def ids(batches):
    return [sample[0] for sample in samples(batches)]


def train(loader, in_step=True):
    """The ids, or the error and the number of steps before it."""
    batches = []
    try:
        for batch in loader:
            batches.append(batch)
            if in_step:
                dist.barrier()
    except ValueError as error:
        if in_step:
            dist.barrier()
        return str(error), len(batches)
    return ids(batches)


@ANY_LOADER
@pytest.mark.parametrize(
    ("reader", "named"),
    [
        (lambda rank: {"seed": rank}, "seed is"),
        (lambda rank: {"percentage": 90, "subset_seed": rank}, "selection is"),
    ],
    ids=["seed", "data"],
)
def test_ranks_with_other_seeds_or_data_all_fail_within_a_few_steps(
    small_file, make, reader, named
):
    results = on_ranks(lambda rank: train(make(dataset_of(small_file, reader(rank)), 2)))
    assert [(named in error, steps) for error, steps in results] == [(True, 3)] * 2


@pytest.mark.parametrize("size", [2, 20], ids=["a long loop", "one step"])
def test_ranks_that_never_wait_for_each_other_fail_too(small_file, size):
    def job(rank):
        time.sleep(rank / 2)
        result = train(own_loader(dataset_of(small_file, {"seed": rank}), size), in_step=False)
        dist.barrier()
        return result

    assert all("seed is" in error for error, _ in on_ranks(job))


def test_each_of_four_ranks_with_its_own_seed_fails(small_file):
    results = on_ranks(lambda rank: train(own_loader(dataset_of(small_file, {"seed": rank}), 1)), 4)
    assert [("seed is" in error, steps) for error, steps in results] == [(True, 3)] * 4


@ANY_LOADER
def test_a_peek_on_one_rank_blocks_nobody_and_then_needs_set_epoch(small_file, make):
    def job(rank):
        dataset = dataset_of(small_file)
        loader, short = make(dataset, 2), make(dataset_of(small_file), 10)
        results = []
        for sets_epoch in False, True:
            if rank == 0:
                next(iter(loader)), next(iter(short))
            dist.barrier()
            if sets_epoch:
                dataset.set_epoch(0)
            results.append(train(loader))
        return results

    (failed, first), (also_failed, second) = on_ranks(job)
    assert all("epoch is" in error and "set_epoch" in error for error, _ in (failed, also_failed))
    assert sorted(first + second) == IDS


def test_a_long_look_on_one_rank_is_no_fault_but_its_lost_epoch_is(small_file):
    def job(rank):
        loader, other = (own_loader(dataset_of(small_file), size) for size in (2, 1))
        results = []
        for sets_epoch in True, False:
            if rank == 0:
                list(islice(loader, 5)), list(islice(other, 9))
            dist.barrier()
            if sets_epoch:
                loader.set_epoch(0)
            results.append(train(loader, in_step=False))
            dist.barrier()
        return results

    (first, failed), (second, also_failed) = on_ranks(job)
    assert sorted(first + second) == IDS
    assert all("epoch is" in error for error, _ in (failed, also_failed))


def test_a_peek_at_a_fixed_order_needs_no_epoch(small_file):
    def job(rank):
        loader = own_loader(dataset_of(small_file, {"shuffle": False}), 2)
        if rank == 0:
            next(iter(loader))
        return train(loader)

    first, second = on_ranks(job)
    assert sorted(first + second) == IDS


@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_rank_holds_up_no_step_of_nested_and_broken_off_loops(small_file, slow):
    def job(rank):
        loader, seen = own_loader(dataset_of(small_file), 2), []
        store = dist.distributed_c10d._get_default_store()
        if rank == slow:
            store.wait(["ahead"])  # until the other has run two loops without it
        for _ in range(2):
            assert len(list(islice(loader, 9))) == 9
        store.set("ahead", "")
        for number, _ in enumerate(loader):
            time.sleep(0.02 * (rank == slow))
            if number % 4 == 0:
                seen.append(ids(own_loader(dataset_of(small_file, {"seed": 1}), 4)))
        return seen

    first, second = on_ranks(job)
    assert [sorted(one + other) for one, other in zip(first, second, strict=True)] == [IDS] * 3


@ANY_LOADER
def test_an_evaluation_on_one_rank_does_not_end_in_silence(small_file, make):
    def job(rank):
        dataset = dataset_of(small_file, {"shuffle": False})
        together = ids(make(dataset, 4))
        if rank == 0:
            return together, ids(make(dataset, 4, world_size=1)), train(make(dataset, 4), False)
        return together

    ((first, whole, (error, _)), logs), (second, _) = on_ranks(job, timeout=3, with_logs=True)
    assert sorted(first + second) == whole == IDS
    assert "rank 1 has not run it in 3 s" in error and "world_size=1" in error
    assert ["waits for rank 1" in line and "world_size=1" in line for line in logs] == [True]


def test_loops_that_stop_at_the_length_are_checked_and_count_as_whole(small_file):
    def job(rank):
        loader = own_loader(dataset_of(small_file, {"shuffle": False}), 4)
        seen = [ids(islice(loader, len(loader) if rank else None)) for _ in range(2)]
        short = own_loader(dataset_of(small_file, {"seed": rank}), 10)
        errors = [train(islice(short, len(short)))[0]]
        return seen, errors + [train(islice(loader, 5), False)[0] for _ in range(1 - rank)]

    (first, errors), (second, (other_error,)) = on_ranks(job, timeout=3)
    assert [sorted(one + other) for one, other in zip(first, second, strict=True)] == [IDS] * 2
    assert "seed is" in errors[0] and "seed is" in other_error and "world_size=1" in errors[1]


def test_an_evaluation_that_outlives_the_first_rank_does_not_either(small_file):
    def job(rank):
        return rank and train(own_loader(dataset_of(small_file), 4), in_step=False)

    assert "world_size=1" in on_ranks(job)[1][0]


def test_a_rank_or_world_size_that_is_not_the_groups_is_refused(small_file):
    def job(rank):
        dataset = dataset_of(small_file)
        wrong = {"rank": 1 - rank}, {"world_size": 4}
        errors = [train(own_loader(dataset, 4, **one), in_step=False)[0] for one in wrong]
        return errors, train(own_loader(dataset, 4, rank=rank))

    (errors, first), (others, second) = on_ranks(job)
    assert all("both rank and world_size" in error for error in errors + others)
    assert sorted(first + second) == IDS


@pytest.mark.integration
def test_peers_under_tensor_parallelism_get_the_same_batches(small_file):
    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        sharded = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        groups = mesh["dp"].get_group(), mesh["dp"], mesh, sharded
        seen = [ids(own_loader(dataset_of(small_file), 3, group=group)) for group in groups]
        seen.append(ids(stock_loader(dataset_of(small_file), 3, group=mesh["dp"])))
        with pytest.raises(ValueError, match=r"mesh\['dp'\]"):
            own_loader(dataset_of(small_file), 3, group=init_device_mesh("cpu", (2, 2)))
        with pytest.raises(ValueError, match="not both"):
            own_loader(dataset_of(small_file), 3, group=mesh["dp"], rank=0)
        dist.barrier()
        return seen

    *by_copy, by_rank, stock = zip(*on_ranks(job, 4), strict=True)
    for first, peer, second, other_peer in *by_copy, stock:
        assert (first, second) == (peer, other_peer) and sorted(first + second) == IDS
    assert sorted(image_id for own in by_rank for image_id in own) == IDS
