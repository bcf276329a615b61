"""How far training has come: an epoch, and the samples of it that all ranks have consumed."""

from loguru import logger

from captiondb.training.steps import Step


class Place:
    """Every pass is a whole new epoch, unless a place was loaded just before it.

    The pass that handed out the latest batch sets the place, so a look at another pass from inside
    the training loop does not move it. Passes from before a `move_to` no longer do.
    """

    def __init__(self) -> None:
        self.epoch = self.consumed = 0
        self.begun = False  # A pass has taken this epoch, so the next one takes another.
        self._held = False  # `set_epoch` has asked for this very epoch.
        self._era = 0  # counts the calls of `move_to`
        self._reported = -1  # the last era whose pass went on in spite of `set_epoch`

    def move_to(self, epoch: int, consumed: int) -> None:
        self._start(epoch, consumed)
        self._era += 1

    def _start(self, epoch: int, consumed: int = 0) -> None:
        self.epoch, self.consumed, self.begun, self._held = epoch, consumed, False, False

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.move_to(epoch, 0)
        elif self.begun:
            # The next pass starts this epoch again. The era stays, as the pass under way may be
            # the one meant: Lightning starts a DataLoader's workers first, and sets the epoch next.
            self._start(epoch)
        self._held = True

    def begin(self, skip: bool) -> int:
        """Start a pass, and return its era. With `skip`, an epoch not asked for is passed over."""
        if self.begun or (skip and not self._held):
            self._start(self.epoch + 1)
        self.begun = True
        return self._era

    def handed_out(self, era: int, step: Step) -> None:
        if era == self._era:
            self.epoch, self.consumed, self.begun = step.shuffle_seed, step.consumed, True
        elif self._held and not self.begun and self._reported != era:
            self._reported = era
            logger.warning(
                "set_epoch({}) came after a pass had begun, which keeps epoch {}'s order and "
                "crops. Lightning does this when it resumes a DataLoader that has workers: give "
                "it a Loader instead.",
                *(self.epoch, step.epoch),
            )

    def ended(self, era: int, epoch: int) -> None:
        if era == self._era:
            self._start(epoch + 1)
