"""Which calls are recorded and which recordings are kept, given their times."""

import pytest

from fusewise._graphs import policy
from fusewise._graphs.policy import Policy, Step


def record(chooser, key):
    """The step of the third call with this key."""
    history = chooser.history_of(key)
    assert [chooser.after_miss(history) for _ in range(2)] == [Step.WARM_UP, Step.TIME]
    history.time_plain(host_seconds=1, seconds=1)
    if (step := chooser.after_miss(history)) is Step.RECORD:
        history.recordings.append(object())
    return step


def test_a_call_whose_limit_is_the_gpu_is_never_recorded():
    chooser = Policy()
    history = chooser.history_of("large")
    history.time_plain(host_seconds=0.5, seconds=1)
    assert {chooser.after_miss(history) for _ in range(9)} == {Step.DEVICE_IS_LIMIT}


@pytest.mark.parametrize(
    ("times", "stays"), [([0.5], True), ([2, 2, 0.5], True), ([0.95] * 3, False)]
)
def test_a_recording_stays_once_a_replay_was_faster(times, stays):
    chooser = Policy()
    record(chooser, "key")
    history = chooser.history_of("key")
    for seconds in times:
        assert history.trials_left
        history.time_replay(seconds)
    assert not history.trials_left
    assert bool(history.recordings) == stays
    assert (chooser.after_miss(history) is Step.DEVICE_IS_LIMIT) != stays


def test_a_key_has_only_so_many_recordings():
    chooser = Policy()
    steps = [record(chooser, "key") for _ in range(policy.MOST_FOR_A_KEY + 1)]
    assert steps == [Step.RECORD] * policy.MOST_FOR_A_KEY + [Step.NO_ROOM]


def test_only_an_idle_recording_gives_way():
    chooser = Policy()
    assert {record(chooser, key) for key in range(policy.MOST_RECORDINGS)} == {Step.RECORD}
    assert record(chooser, "early") is Step.NO_ROOM
    for _ in range(policy.IDLE_CALLS):
        chooser.history_of(0)
    assert record(chooser, "late") is Step.RECORD
    assert [key in chooser.histories for key in (0, 1, 2)] == [True, False, True]


def test_keys_that_never_recur_are_forgotten():
    chooser = Policy()
    record(chooser, "recorded")
    for key in range(3 * policy.MOST_KEYS):
        chooser.history_of(key)
    assert len(chooser.histories) == policy.MOST_KEYS
    assert chooser.sees_no_repeats
    assert chooser.history_of("recorded").recordings
    assert not chooser.sees_no_repeats
