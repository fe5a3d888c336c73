import pytest
from studies import Study

STUDY = """
    from ranktide.orchestrator.control.streams import keeper

    keeper.FIRST_SEAL_S = 1000

    def solve(n, kept, unkept):
        if n == 3:
            await_file("resumed")
        kept.put(n=n)
        unkept.put(n=n)

    def count(samples):
        return sum(1 for _ in samples)

    def save_early(samples):
        checkpoints, state = context().checkpoints, {"samples": samples}
        if os.path.exists("resumed"):
            time.sleep(4)  # the order that matters has this reader listen last
        if checkpoints.restore(state):
            return count(samples)
        batches = iter(samples.batches(1))
        for _ in range(3):
            next(batches)
        await_file("three done")
        checkpoints.save(1, state)
        checkpoints.flush()
        mark(1, "saved")
        await_file("never")

    @workflow
    def study(run: Run):
        with run.stream("kept", keep=True) as kept, run.stream("unkept") as unkept:
            whole, rest = run.submit(count, kept.reader), run.submit(save_early, unkept.reader)
            members = run.map(solve, range(4), kept=kept.writer, unkept=unkept.writer)
        if not os.path.exists("resumed"):
            list(zip(range(3), members))
            mark(1, "three done")
            await_file("saved")
            os.kill(os.getpid(), signal.SIGKILL)
        print(whole.result(60), rest.result(60), len(kept.dataset(60)))
"""


@pytest.mark.slow
def test_members_that_one_reader_has_finished_with_still_run_for_the_other(tmp_path):
    study = Study(tmp_path, STUDY)
    study.run("--cpus=6", check=False)
    assert study.marks("saved")
    study.touch("resumed")
    whole, rest, kept = map(int, study.run("--cpus=6").stdout.split())
    assert whole == kept == 4 and 1 <= rest <= 4
