"""A short run of the soak, and proof that each of its detectors can fail."""

import signal

from tests.faults.leaks import Leak, census
from tests.faults.rig import running_rig
from tests.support.ferry import write_tree


def test_faulted_tasks_end_truthfully_and_leak_nothing(moto, tmp_path):
    with running_rig(moto, tmp_path, seed=1, Timeout="2s") as rig:
        first = rig.round(8, 8)
        before = {name: census(served) for name, served in rig.fleet.items()}
        second = rig.round(8, 8)
        leaks = [Leak(name, before[name], census(served)) for name, served in rig.fleet.items()]

    for tally in (first, second):
        assert (tally.false_completions, tally.partial_files) == ([], [])
        assert tally.faulted == 8
    assert first.complete + second.complete >= 6
    assert first.doomed + second.doomed == 4
    assert rig.temporary_files() == []
    assert [(leak.descriptors, leak.threads, leak.memory) for leak in leaks] == [(0, 0, 0)] * 3


def test_the_detectors_notice_a_weaker_rule_and_planted_faults(moto, tmp_path):
    with running_rig(moto, tmp_path, seed=7, Verify="size") as rig:
        write_tree(rig.mount, {"t0/dir/a": b"half", "t0/.tesferry-stray": b""})
        tally = rig.round(3, 3)
        before = census(planner := rig.fleet["planner"])
        planner.process.send_signal(signal.SIGUSR2)
        leak = Leak("planner", before, census(planner))

    assert {"t1", "t2"} <= set(tally.false_completions)  # Their driver exports other bytes.
    assert tally.partial_files == [rig.mount / "t0/dir/a"]
    assert len(rig.temporary_files()) == 1
    assert (leak.descriptors, leak.threads) == (1, 1)
    assert leak.memory
