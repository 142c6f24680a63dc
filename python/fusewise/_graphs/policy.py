"""Which calls are recorded, and which recordings are kept. It knows nothing of CUDA.

The first call with a key runs as before, and warms the libraries up. The second is timed. If the
host was its limit, the third is recorded, and the recording stays once a replay has been faster.
"""

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Recording = TypeVar("Recording")

MOST_KEYS, MOST_RECORDINGS = 512, 64
# A key has one for each way through its conditions, and for each call that awaits its backward.
MOST_FOR_A_KEY = 4
# When there is no room, a key gives way that has not come for so many calls.
IDLE_CALLS = 1000
# Shares of a plain call's time: the least that the host must be busy, and the most for a replay.
HOST_SHARE, REPLAY_SHARE = 0.75, 0.9
TRIALS = SETBACKS = 3
# After so many new keys in a row, a part of the call may be what recurs.
NEW_KEYS = 3


class Step(enum.Enum):
    """What to do with a call that no recording has served. A value is a reason in the report."""

    WARM_UP = "it is the first call of its kind"
    TIME = "it is the second call of its kind, which is timed"
    RECORD = "its recording was put off, or did not fit it"
    DEVICE_IS_LIMIT = "the GPU is its limit, not the host"
    NO_ROOM = "there is no room for another recording"
    REFUSED = "it cannot be recorded"


@dataclass(eq=False)
class History(Generic[Recording]):
    """Of the calls with one key."""

    recordings: list[Recording] = field(default_factory=list)
    refusal: str | None = None
    misses: int = 0
    """Since the latest recording."""
    plain_seconds: float = 0
    gains: bool = True
    trials_left: int = TRIALS
    setbacks: int = 0
    last_call: int = 0

    def refuse(self, reason: str) -> None:
        self.refusal, self.recordings = reason, []

    def drop(self, recording: Recording) -> None:
        self.recordings = [each for each in self.recordings if each is not recording]

    def set_back(self, reason: str) -> None:
        """For what may be chance. It waits a call longer each time, to meet another of a loop."""
        self.setbacks += 1
        self.misses = -self.setbacks
        if self.setbacks >= SETBACKS:
            self.refuse(reason)

    def time_plain(self, host_seconds: float, seconds: float) -> None:
        if not self.recordings:
            self.plain_seconds, self.gains = seconds, host_seconds >= HOST_SHARE * seconds

    def time_replay(self, seconds: float) -> None:
        is_faster = seconds <= REPLAY_SHARE * self.plain_seconds
        self.trials_left = 0 if is_faster else self.trials_left - 1
        if not (is_faster or self.trials_left):
            self.gains, self.recordings = False, []


class Policy(Generic[Recording]):
    def __init__(self) -> None:
        self.histories: dict[Hashable, History[Recording]] = {}
        self._calls = self._latest_repeat = 0

    @property
    def sees_no_repeats(self) -> bool:
        return self._calls - self._latest_repeat >= NEW_KEYS

    def history_of(self, key: Hashable) -> History[Recording]:
        self._calls += 1
        if (history := self.histories.get(key)) is not None:
            self._latest_repeat = self._calls
        else:
            if len(self.histories) >= MOST_KEYS:
                self._forget_oldest(recorded=False)
            history = self.histories[key] = History()
        history.last_call = self._calls
        return history

    def after_miss(self, history: History[Recording]) -> Step:
        if history.refusal:
            return Step.REFUSED
        if not history.gains:
            return Step.DEVICE_IS_LIMIT
        history.misses += 1
        if history.misses <= 2:
            return Step.TIME if history.misses == 2 else Step.WARM_UP
        if len(history.recordings) >= MOST_FOR_A_KEY or not self._makes_room():
            return Step.NO_ROOM
        history.misses = 0
        return Step.RECORD

    def _makes_room(self) -> bool:
        count = sum(len(history.recordings) for history in self.histories.values())
        return count < MOST_RECORDINGS or self._forget_oldest(recorded=True)

    def _forget_oldest(self, recorded: bool) -> bool:
        histories = self.histories
        keys = (key for key in histories if bool(histories[key].recordings) == recorded)
        oldest = min(keys, key=lambda key: histories[key].last_call)
        if recorded and self._calls - histories[oldest].last_call < IDLE_CALLS:
            return False
        del histories[oldest]
        return True
