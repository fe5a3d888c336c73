"""Reports of stored and of made-up run folders."""

import math
import shutil

import numpy as np
import pytest
from report_rig import STORED, opened, report, starts_of, stored_run, svg_of, table

from ranktide.orchestrator import RunError, read_metrics
from ranktide.orchestrator.cli.report import write_report
from ranktide.orchestrator.cli.terminal import CommandError
from ranktide.orchestrator.report.formats import metrics as rows
from ranktide.orchestrator.report.formats import timeline as r
from ranktide.orchestrator.report.sections.bottleneck import StreamBalance
from ranktide.orchestrator.report.sections.metric_curves import gather_panels
from ranktide.orchestrator.report.sections.occupancy import occupancy


def row(step, number=0, attempt=1, rank=0, **metrics):
    return rows.Row(1, "train", number, 1, attempt, rank, 1e9, step, metrics)


def test_a_folder_of_format_1_gives_the_same_figures(browser, tmp_path):
    with opened(browser, report(stored_run(tmp_path))) as page:
        assert {name: hours for name, hours, *_ in table(page, "#node-hours")} == {
            "Used": "2.60",
            "Waiting": "0.50",
            "Lost": "0.30",
            "Repeated": "0.10",
            "Launching": "0.10",
            "Down": "1.00",
            "Idle": "0.40",
            "Held": "5.00",
        }
        assert page.inner_text("#verdict") == (
            "The solvers were the bottleneck: train waited for samples 40% of the time and spent "
            "12% reusing old ones for want of new, and solve waited to send 1% of the time."
        )
        assert "70% of the CPUs and 100% of the GPUs" in page.inner_text("#utilisation")
        assert [(row[1], row[-1]) for row in table(page, "#faults")] == [
            ("node lost", "Not back"),
            ("4 × rank lost", "Ran again after 12 s (3 of 4)"),  # noqa: RUF001
        ]
        assert "numpy 2.1.0 → 2.2.0" in page.inner_text("#starts")
        assert page.inner_text("#command").splitlines() == [
            "cd /data",
            "RANKTIDE_LAUNCHER=pmix /opt/env/bin/python /data/study.py --members 8",
        ]
        assert page.inner_text("#sbatch") == "sbatch /data/job.sh"
        lanes = svg_of(page.locator("#timeline img"))
        assert all(f">{label}<" in lanes for label in ("n1", "n2", "n3", "start 2", "hours"))
    frame = read_metrics(STORED)
    np.testing.assert_equal(frame["loss"].to_numpy(), [0.5, math.nan, 0.25])
    assert frame["norm"][2] == -math.inf
    assert frame["time"][0].isoformat() == "2026-09-21T14:14:20.250000+00:00"


@pytest.mark.slow
def test_a_message_of_several_lines_keeps_them(browser, tmp_path):
    root = stored_run(tmp_path)
    timeline = root / "timeline" / "000001.jsonl"
    timeline.write_text(timeline.read_text().replace("the node n2", r"a rank.\nIt printed <b>"))
    with opened(browser, report(root)) as page:
        assert "solve lost a rank.\nIt printed <b>" in page.inner_text("#faults")


def test_the_grid_puts_each_task_on_its_node_at_its_time():
    grid = occupancy(starts_of(STORED), {"train": 0, "solve": 1})

    def by_hour(amounts):
        return (amounts.reshape(3, 3, -1).sum(axis=-1) / 3600).round(6).tolist()

    assert grid.lanes == ["n1", "n2", "n3"]
    assert by_hour(grid.held) == [[4, 4, 0], [4, 4, 0], [0, 0, 4]]
    assert by_hour(grid.busy[1]) == [[1, 2, 0], [4, 0, 0], [0, 0, 1]]
    assert by_hour(grid.down) == [[0, 0, 0], [0, 4, 0], [0, 0, 0]]


def test_a_folder_with_no_timeline_still_has_a_report(browser, tmp_path):
    root = stored_run(tmp_path)
    shutil.rmtree(root / "timeline")
    with opened(browser, report(root)) as page:
        assert "has no timeline" in page.inner_text("#verdict")
        assert page.locator("img").count() == page.locator("#metrics img").count() == 1


def test_a_run_that_has_only_just_begun_has_a_report(tmp_path):
    root = stored_run(tmp_path)
    (root / "metrics.jsonl").unlink()
    (root / "timeline" / "000001.jsonl").write_bytes(b"\0" * 100)
    last = root / "timeline" / "000002.jsonl"
    last.write_text(last.read_text().partition("\n")[0])
    assert "The timeline lacks 1 start" in report(root).read_text()


@pytest.mark.parametrize("name", ["timeline/000002.jsonl", "metrics.jsonl"])
def test_a_later_format_is_refused_by_name(tmp_path, name):
    path = stored_run(tmp_path) / name
    path.write_text('{"version":2,"other":"fields"}\n')
    with pytest.raises(RunError, match=f"{name} has format 2"):
        report(tmp_path / "stored")


def test_a_wrong_output_loses_nothing(tmp_path):
    root = stored_run(tmp_path)
    with pytest.raises(CommandError, match="is no web page"):
        write_report(root, root / "metrics.jsonl", None)
    assert len(read_metrics(root)) == 3
    with pytest.raises(CommandError, match="--output"):
        write_report(root, tmp_path / "absent" / "report.html", None)


@pytest.mark.slow
def test_a_page_of_noise_on_many_nodes_stays_under_5_mb(tmp_path):
    """Every part is past its limit, and no picture compresses."""
    root, rng, nodes = stored_run(tmp_path), np.random.default_rng(0), 400
    names, tasks = [f"node{n}" for n in range(nodes)], [f"task{n}" for n in range(3)]
    records = [r.Start(1, 1e9, [r.NodeSize(name, 30) for name in names], [], "/", {}, {})]
    for at in range(1, 601):
        busy = {task: rng.integers(0, 11, nodes).tolist() for task in tasks}
        flows = {f"s{n}": r.Flow("task0", reading_s=1, fill=rng.random()) for n in range(7)}
        records.append(r.UsageSample(at, busy, streams=flows))
        records.append(r.Fault(at, at, "error", "<" * 600, "task1", names[at // 2 :][:16], 1700))
        records.append(r.Recovery(at, at, names[at // 2 :][:16]))
    records.append(r.Fault(600, 601, "node lost", "The last and rarest.", nodes=["node9"]))
    (root / "timeline" / "000001.jsonl").unlink()
    (root / "timeline" / "000002.jsonl").write_text("".join(map(r.encode, records)))
    with (root / "metrics.jsonl").open("wb") as file:
        for step in range(8 * 200):
            values = {f"m{n}": rng.random() for n in range(13)}
            file.write(rows.encode(row(step % 200, number=step // 200, **values)))
    path = report(root)
    assert path.stat().st_size < 5_000_000
    for text in (
        "1,020,001",
        "The last and rarest.",
        "show 66,301 of",
        "400 nodes share 200 lanes",
    ):
        assert text in path.read_text()


def test_curves_keep_attempts_apart_and_pool_ranks_and_members():
    logged = [
        *(
            row(s, attempt=a, rank=k, loss=10 * a + k)
            for a in (1, 2)
            for s in (0, 1)
            for k in (0, 2)
        ),
        *(row(step, number=n, residual=n) for n in range(101) for step in (0, 1)),
        *(row(0, number=n, energy=n) for n in range(20)),
    ]
    (loss, residual, energy), left_out = gather_panels(logged)
    assert [(line.label, list(line.middle)) for line in loss.lines] == [
        ("attempt 1", [11, 11]),
        ("attempt 2", [21, 21]),
    ]
    [pooled] = residual.lines
    assert (pooled.low[0], pooled.middle[0], pooled.high[0], residual.calls) == (5, 50, 95, 101)
    assert (list(energy.values), energy.lines, left_out) == (list(range(20)), [], 0)


@pytest.mark.filterwarnings("error")
def test_extreme_values_are_drawn(tmp_path):
    root = stored_run(tmp_path)
    shutil.rmtree(root / "timeline")
    logged = [
        *(row(0, rank=n, wild=x) for n, x in enumerate((-1.7e308, 1.7e308))),
        *(row(n, diverging=x) for n, x in enumerate((5e-324, 1.7e308))),
        *(row(0, number=n, same=1e20) for n in range(9)),
    ]
    (root / "metrics.jsonl").write_bytes(b"".join(map(rows.encode, logged)))
    assert report(root).read_text().count("<img") == 3


@pytest.mark.parametrize(
    ("limit", "facts"),
    [
        ("neither", {"starved": 0.03, "blocked": 0.05}),
        ("both", {"starved": 0.3, "blocked": 0.4, "fill": 0.5}),
        ("solvers", {"starved": 0.93, "blocked": 0.81, "fill": 0}),  # members of one sample
        ("solvers", {"starved": 0.4, "blocked": 0.8, "fill": 0.01}),
        ("solvers", {"surplus": 0.7, "draining": 0.15, "blocked": 0.12, "fill": 1}),
        ("solvers", {"starved": 0.6, "kept": True}),
        ("trainer", {"blocked": 0.3, "fill": 1, "kept": True}),
        ("disk", {"starved": 0.6, "blocked": 0.7, "kept": True}),
        ("disk", {"reader": "", "blocked": 0.7, "kept": True}),
        ("solvers", {"reader": "", "blocked": 0.05, "kept": True}),
        ("disk", {"writers": [], "starved": 0.5}),
        ("trainer", {"writers": [], "starved": 0.02}),
        ("unknown", {"fill": 0}),
        ("unknown", {"fill": None}),
        ("unknown", {"reading_s": 1, "starved": 0.9}),
    ],
)
def test_verdicts(limit, facts):
    calm = {"starved": 0, "surplus": 0, "draining": 0, "blocked": 0, "fill": 0.1, "kept": False}
    ends = {"stream": "samples", "reader": "train", "writers": ["solve"], "reading_s": 100}
    verdict = StreamBalance(**(calm | ends | facts)).verdict
    assert verdict.limit == limit
    surprising = limit == "solvers" and facts.get("blocked", 0) > 0.5
    assert ("not for room" in verdict.sentence) == surprising
