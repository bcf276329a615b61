import copy

import pytest

from tests.training.trainers.runs import EPOCHS, make_dataset, seen, undisturbed

torchdata = pytest.importorskip("torchdata.stateful_dataloader")
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

BATCH_SIZE, STEPS = 4, 10
WORKERS = pytest.mark.parametrize("workers", [0, 2])


def make_loader(path, workers, state=None, **options):
    dataset = make_dataset(path)
    loader = torchdata.StatefulDataLoader(
        dataset, batch_sampler=dataset.batch_sampler(BATCH_SIZE), num_workers=workers, **options
    )
    if state is not None:
        loader.load_state_dict(copy.deepcopy(state))
    return loader


def train(loader, epochs, set_epoch=True):
    """The batches, the state after each, and the state after each epoch."""
    steps, states, edges = [], [], []
    for epoch in epochs:
        if set_epoch:
            loader.batch_sampler.set_epoch(epoch)
        for batch in loader:
            steps.append(seen(batch))
            states.append(copy.deepcopy(loader.state_dict()))
        edges.append(copy.deepcopy(loader.state_dict()))
    return steps, states, edges


@pytest.fixture(scope="module")
def expected(small_file):
    return undisturbed(make_dataset(small_file), BATCH_SIZE)


@WORKERS
@pytest.mark.parametrize("set_epoch", [True, False], ids=["set_epoch", "no set_epoch"])
def test_a_resume_gives_the_rest_from_mid_epoch_the_last_batch_and_an_ended_epoch(
    small_file, expected, workers, set_epoch
):
    steps, states, edges = train(make_loader(small_file, workers), range(EPOCHS), set_epoch)
    assert steps == expected
    for state, done, epoch in [
        (states[STEPS + 2], STEPS + 3, 1),
        (states[2 * STEPS - 1], 2 * STEPS, 1),
        (edges[1], 2 * STEPS, 2),
    ]:
        loader = make_loader(small_file, workers, state)
        assert train(loader, range(epoch, EPOCHS), set_epoch)[0] == expected[done:]


@WORKERS
def test_a_resumed_run_resumes_again_in_the_same_epoch(small_file, expected, workers):
    states = train(make_loader(small_file, workers), range(2))[1]
    states = train(make_loader(small_file, workers, states[STEPS]), [1])[1]
    assert train(make_loader(small_file, workers, states[5]), [1, 2])[0] == expected[STEPS + 7 :]


def test_persistent_workers_resume_after_an_ended_epoch(small_file, expected):
    edges = train(make_loader(small_file, 2, persistent_workers=True), [0])[2]
    loader = make_loader(small_file, 2, edges[0], persistent_workers=True)
    assert train(loader, [1, 2])[0] == expected[STEPS:]


@WORKERS
def test_a_state_taken_before_training_does_not_spoil_later_ones(small_file, expected, workers):
    loader = make_loader(small_file, workers)
    loader.state_dict()  # Starts the workers, and so a pass, before set_epoch.
    states = train(loader, [0])[1]
    assert train(make_loader(small_file, workers, states[6]), [0])[0] == expected[7:STEPS]
