import os
import shutil
import subprocess
import sys

import psutil
import pytest
from command_tasks import (
    AWKWARD,
    HERE,
    LIBRARIES,
    Sprawl,
    build_solver,
    execute,
    failing_early,
    hosts_of_one_world,
    report,
)

from ranktide.common.launch.library import find_library
from ranktide.common.launch.linkage import linked_library
from ranktide.orchestrator import CommandFailed, Run, TaskTimeout

from support import BIN, wait_until

pair = execute.options(ranks=2, timeout=60)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("mpi") / "it's : a run", cpus=2, quiet=True) as run:
        yield run


def foreign_library():
    return "mpich" if find_library().name == "Open MPI" else "openmpi4"


@pytest.mark.every_mpi
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_program_gets_the_launcher_of_its_own_mpi(run, tmp_path, library):
    solver = build_solver(library, tmp_path)
    assert len(hosts_of_one_world(run.submit(pair, [solver]).result())) == 2


@pytest.mark.parametrize("library", ["mpich", "openmpi4"])
def test_a_killed_rank_fails_the_call(run, tmp_path, library):
    with pytest.raises(CommandFailed, match="signal 9"):
        run.submit(pair, [build_solver(library, tmp_path), "crash"]).result()


@pytest.mark.parametrize("library", ["mpich", "openmpi4"])
def test_a_rank_that_fails_before_mpi_init_strands_nobody(run, tmp_path, library):
    argv = failing_early(build_solver(library, tmp_path), rank=1)
    with pytest.raises(CommandFailed, match="no licence") as caught:
        run.submit(pair, argv).result()
    assert caught.value.returncode == 3


def test_the_library_is_the_one_that_setup_chose(run, tmp_path):
    solver = build_solver("mpich", tmp_path, rpath=False)
    setup = [f"PATH={tmp_path}:/usr/bin", f"export LD_LIBRARY_PATH={LIBRARIES['mpich'].parent}"]
    assert len(hosts_of_one_world(run.submit(pair, [solver.name], setup=setup).result())) == 2


@pytest.mark.every_mpi
def test_an_mpi4py_script_gets_our_own_launcher(run):
    code = "from mpi4py.MPI import COMM_WORLD as w; w.rank or print(w.size)"
    assert run.submit(pair, [sys.executable, "-c", code]).result().stdout.read_text() == "2\n"


@pytest.mark.every_mpi
def test_a_wrapped_program_is_recognised_or_else_stopped(run, tmp_path):
    solver = build_solver(foreign_library(), tmp_path)
    (tmp_path / "wrapper").write_text(f'{solver} "$@" | cat\n')
    assert len(hosts_of_one_world(run.submit(pair, ["sh", tmp_path / "wrapper"]).result())) == 2
    hidden = ["sh", "-c", '"$SOLVER" linger; exit']
    with pytest.raises(CommandFailed, match=r"does not suit.* Set `mpi` to '(.+)'") as caught:
        run.submit(pair, hidden, env={"SOLVER": solver}).result()
    lingering = [str(solver), "linger"]
    wait_until(
        lambda: all(p.info["cmdline"] != lingering for p in psutil.process_iter(["cmdline"])),
        "the end of the lone ranks",
    )
    remedy = str(caught.value).split("'")[-2]
    done = run.submit(pair, ["sh", "-c", '"$SOLVER"'], env={"SOLVER": solver}, mpi=remedy).result()
    assert len(hosts_of_one_world(done)) == 2


def test_launchers_that_would_mislead_are_refused(run, tmp_path):
    mpich, open_mpi = (build_solver(library, tmp_path) for library in ("mpich", "openmpi4"))
    for argv, mpi, message in [
        ([mpich], shutil.which("mpiexec.openmpi"), "uses MPICH .* does not suit"),
        ([open_mpi], BIN / "mpiexec", "uses Open MPI 4.* does not suit"),
        ([mpich], BIN / "mpiexec.gforker", "reports success"),
        ([mpich], "pmi3", "no MPI launcher 'pmi3'"),
        ([BIN / "mpiexec", "-n", 2, mpich], None, "execute adds the launcher"),
    ]:
        with pytest.raises(CommandFailed, match=message):
            run.submit(pair, argv, mpi=mpi, check=False).result()
    # Outside Slurm, a Slurm type says nothing.
    assert len(hosts_of_one_world(run.submit(pair, [mpich], mpi="pmi2").result())) == 2


@pytest.mark.parametrize(
    ("library", "rejected"),
    [
        ("mpich", ["none", "pmix", "pmix_v4"]),
        ("openmpi4", ["none"]),
        ("openmpi5", ["none", "pmi2"]),
    ],
)
def test_slurm_types_that_do_not_suit_are_known(tmp_path, library, rejected):
    found = linked_library(build_solver(library, tmp_path), os.environ)
    assert os.path.samefile(found.path, LIBRARIES[library])
    assert list(filter(found.rejects, ["none", "pmi2", "pmix", "pmix_v4"])) == rejected


@pytest.mark.every_mpi
def test_each_rank_gets_its_arguments_and_its_own_share(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    both = report.options(ranks=2, gpus_per_rank=1)
    with Run(tmp_path / "run", cpus=2, quiet=True) as run:
        ranks = run.submit(both, *AWKWARD).result()
        chosen = {"OMP_NUM_THREADS": "3", "CUDA_VISIBLE_DEVICES": ""}
        overridden = run.submit(both, env=chosen).result()
    assert [rank["argv"] for rank in ranks] == [AWKWARD] * 2
    assert sorted(rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in ranks) == ["4", "7"]
    assert [rank["env"]["OMP_NUM_THREADS"] for rank in ranks] == ["1", "1"]
    if len(os.sched_getaffinity(0)) > 1:
        assert not set(ranks[0]["cores"]) & set(ranks[1]["cores"])
    assert [rank["env"].items() >= chosen.items() for rank in overridden] == [True, True]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.every_mpi)])
def test_cancel_ends_the_whole_tree(run, ranks):
    sprawl = Sprawl()
    future = run.submit(execute.options(ranks=ranks), sprawl.argv, setup="unset RANKTIDE_GANG")
    sprawl.await_spread(ranks)
    assert future.cancel()
    sprawl.await_end()


def test_a_timeout_ends_the_whole_tree(run):
    sprawl = Sprawl()
    future = run.submit(execute.options(ranks=2, timeout=3), sprawl.argv)
    sprawl.await_spread(2)
    assert isinstance(future.exception(), TaskTimeout)
    sprawl.await_end()


@pytest.mark.every_mpi
def test_nothing_survives_a_killed_controller(tmp_path):
    sprawl = Sprawl()
    argv = [sys.executable, HERE / "command_job.py", "sprawl", sprawl.seconds, "2"]
    env = os.environ | {"PYTHONPATH": str(HERE.parents[1])}
    with subprocess.Popen(argv, cwd=tmp_path, env=env) as controller:
        try:
            sprawl.await_spread(2)
        finally:
            controller.kill()
    sprawl.await_end()
