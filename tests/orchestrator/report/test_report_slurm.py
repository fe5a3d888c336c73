from report_rig import report, starts_of
from studies import Study

from ranktide.orchestrator.report.sections.node_hours import add_up

from support import wait_until

MEMBERS = """
    @task(ranks=2, gpus_per_rank=1)
    def member(n):
        if context().rank == 0:
            mark(socket.gethostname())
        await_file("gate")

    @workflow
    def study(run: Run):
        list(run.map(member, range(2)))
"""


def test_a_lost_node_shows_with_its_cost_and_the_recovery(new_testbed, tmp_path):
    cluster = new_testbed(nodes=2, cpus=2, gpus=2, settings={"SlurmdTimeout": 300})
    study = Study(tmp_path, MEMBERS)
    line = "exec python study.py --node-timeout 8"
    job = study.sbatch(cluster, "-N2", "--exclusive", "--gres=gpu:2", "--no-kill", line=line)
    wait_until(lambda: sorted(study.marks()) == ["node1", "node2"], "both members", 90)
    root = study.run_folder
    cluster.kill("node2")

    def has_been_down():
        return any(sample.down for sample in starts_of(root)[0].samples)

    wait_until(has_been_down, "the loss", 60)
    study.touch("gate")
    wait_until(lambda: starts_of(root)[0].end, "the end", 90)

    [start] = starts_of(root)
    assert (start.state, start.opening.job_id) == ("finished", str(job))
    assert start.opening.batch_script == str(tmp_path / "job.sh")
    assert "MPI" in start.opening.software
    node, rank = start.faults
    assert (node.kind, node.nodes, node.number in start.recoveries) == (
        "node lost",
        ["node2"],
        False,
    )
    assert (rank.kind, rank.task, rank.nodes) == ("rank lost", "member", ["node2"])
    assert start.recoveries[rank.number].nodes == ["node1"]
    accounts = add_up([start])
    assert accounts.lost > 4 and 0 < accounts.down < start.seconds - node.at + 0.1
    assert abs(accounts.gpu_busy_s - 2 * accounts.by_task["member"]) < 0.1
    assert "node down" in report(root).read_text()
