import json
import os
import subprocess
import sys

import psutil
import pytest
import stand_ins
from probed_job import PROBE

from ranktide.common.launch.environment import rank_environment, step_environment
from ranktide.common.launch.errors import MpiNotFound, PlatformError
from ranktide.common.launch.launcher import GangLauncher, local_launch
from ranktide.common.launch.layout import Node
from ranktide.common.launch.library import MpiLibrary, find_library
from ranktide.slurm.errors import SlurmError, UnsupportedLayout
from ranktide.slurm.launch.hosts import hosts_launch
from ranktide.slurm.launch.launcher import slurm_type, slurm_types
from ranktide.slurm.launch.steps import gang_step


def layout_of(text, gpus=0):
    entries = (entry.split(":") for entry in text.split(","))
    return [(Node(name, 4, None, gpus, 0), int(ranks)) for name, ranks in entries]


def start(launch, *args):
    return subprocess.run(
        [*launch.argv, sys.executable, *args],
        env=step_environment(os.environ) | launch.env | rank_environment(True),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
    )


def ranks_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.split("RANKS")[1].splitlines()[0])


@pytest.mark.every_mpi
def test_local_ranks_are_one_unbound_world():
    ranks = ranks_of(start(local_launch(3), PROBE, "rank"))
    assert [rank["affinity"] for rank in ranks] == [sorted(os.sched_getaffinity(0))] * 3


@pytest.mark.every_mpi
def test_a_rank_of_mpirun_can_start_a_world_and_a_lone_process():
    code = f"""
import os, subprocess, sys
from ranktide.common.launch.launcher import local_launch
from ranktide.common.launch.environment import step_environment
launch = local_launch(2)
for prefix in (launch.argv, []):
    env = step_environment(os.environ) | launch.env
    subprocess.run([*prefix, sys.executable, {str(PROBE)!r}, "rank"], env=env, check=True)
"""
    done = start(local_launch(1, find_library().mpiexec), "-c", code)
    assert done.returncode == 0, done.stderr
    worlds = [json.loads(part.splitlines()[0]) for part in done.stdout.split("RANKS")[1:]]
    assert list(map(len, worlds)) == [2, 1]


@pytest.mark.every_mpi
def test_a_killed_rank_shows_in_the_status_when_that_is_needed():
    launch = GangLauncher(()).gang_launch(layout_of("here:2"), cpus_per_rank=1, needs_status=True)
    done = start(launch, PROBE, "dying_rank")
    assert "DYING" in done.stdout
    assert done.returncode != 0


def test_the_embedded_mpi_opens_no_port():
    launch = local_launch(2)
    code = "from mpi4py import MPI; import time; MPI.COMM_WORLD.barrier(); print(flush=True)"
    code += "; MPI.COMM_WORLD.rank or input(); MPI.COMM_WORLD.barrier()"
    with psutil.Popen(
        [*launch.argv, sys.executable, "-c", code],
        env=os.environ | launch.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as launcher:
        launcher.stdout.readline()
        processes = [launcher, *launcher.children(recursive=True)]
        sockets = [process.net_connections("inet") for process in processes]
        launcher.communicate(b"\n", timeout=30)
    assert sockets == [[], [], []]


def test_launcher_state_goes_and_settings_stay():
    kept = """PATH SLURM_CONF SLURM_JOB_ID SLURM_JOB_NODELIST_HET_GROUP_1 SLURM_ARRAY_TASK_ID
        SLURMD_NODENAME SLURM_TMPDIR SLURM_PMIX_TIMEOUT CUDA_VISIBLE_DEVICES UCX_TLS OMPI_MCA_btl
        OMPI_MCA_plm_slurm_args PRTE_MCA_plm_slurm_args HYDRA_LAUNCHER_EXTRA_ARGS HYDRA_BOOTSTRAP
        PMIX_MCA_psec I_MPI_PMI_LIBRARY PMI_MMAP_SYNC_WAIT_TIME MPI4PY_LIBMPI""".split()  # noqa: SIM905
    dropped = """SLURM_NTASKS SLURM_NPROCS SLURM_NNODES SLURM_NTASKS_PER_NODE SLURM_CPU_BIND_LIST
        SLURM_HINT SLURM_DISTRIBUTION SLURM_MEM_PER_CPU SLURM_MEM_PER_NODE_HET_GROUP_1 SLURM_GPUS
        SLURM_GRES SLURM_TRES_PER_TASK SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_EXPORT_ENV
        SLURM_MPI_TYPE SLURM_STEP_ID SLURM_PROCID SLURM_PMIX_MAPPING_SERV PMI_FD PMI_RANK PMIX_RANK
        OMPI_COMM_WORLD_SIZE OMPI_MCA_orte_hnp_uri HYDI_CONTROL_FD""".split()  # noqa: SIM905
    assert list(step_environment(dict.fromkeys(kept + dropped, "1"))) == kept


@pytest.mark.parametrize("layout", ["n1:1,n2:3", "n1:2,n2:1,n3:2", "n10:1,n9:1", "n1:5"])
def test_srun_refuses_what_it_would_place_wrongly(layout):
    with pytest.raises(UnsupportedLayout, match="n1"):
        gang_step(layout_of(layout), cpus_per_rank=1, mpi="pmi2", heterogeneous=False)


def test_the_jobs_own_order_of_nodes_counts(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "z1,a[1-2]")
    options = {"cpus_per_rank": 1, "mpi": "pmi2", "heterogeneous": False}
    assert "--nodelist=z1,a2" in gang_step(layout_of("z1:1,a2:1"), **options).argv
    with pytest.raises(UnsupportedLayout):
        gang_step(layout_of("a2:1,z1:1"), **options)


def test_what_later_releases_pass_to_mpiexec_is_kept(monkeypatch, tmp_path):
    stand_ins.install(
        monkeypatch, tmp_path, hydra="echo HYDRA build", open="echo 'mpiexec (Open MPI) 5.0.1'"
    )
    for name in ("HYDRA_LAUNCHER_EXTRA_ARGS", "PRTE_MCA_plm_slurm_args"):
        monkeypatch.setenv(name, "--external-launcher")
    layout = layout_of("n1:1,n2:3")
    hydra = hosts_launch(layout, "hydra", False).env["HYDRA_LAUNCHER_EXTRA_ARGS"]
    for options in (hydra, hosts_launch(layout, "open", False).argv[-1]):
        assert {"--external-launcher", "--overlap"} <= set(options.split())


def test_launches_that_cannot_work_say_why(monkeypatch, tmp_path):
    stand_ins.install(monkeypatch, tmp_path, strange="echo a launcher")
    options = {"cpus_per_rank": 1}
    with pytest.raises(PlatformError, match="need a Slurm job"):
        GangLauncher(()).gang_launch(layout_of("n1:1,n2:1"), **options)
    with pytest.raises(PlatformError, match="name the program's mpiexec"):
        GangLauncher(()).gang_launch(layout_of("n1:2"), mpi="pmix", **options)
    with pytest.raises(MpiNotFound, match="'pmi3'"):
        GangLauncher(()).gang_launch(layout_of("n1:2"), mpi="pmi3", **options)
    with pytest.raises(SlurmError, match="chosen nodes"):
        hosts_launch(layout_of("n1:1,n2:1"), "strange", False)


def test_a_missing_library_names_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "libmpi.so"))
    with pytest.raises(MpiNotFound, match="unset MPI4PY_LIBMPI"):
        find_library()


@pytest.mark.parametrize(
    ("name", "build", "listing", "choice"),
    [
        ("MPICH", "", "MPI plugin types are...\n\tnone\n\tpmix\n\tpmi2", "pmi2"),
        ("MPICH", "--with-pmix=/usr", "srun: MPI types are...\nsrun: pmi2\nsrun: pmix", "pmix"),
        ("MPICH", "CRAY MPICH version 8", "\tpmi2\n\tcray_shasta", "cray_shasta"),
        ("Open MPI", "", "\tnone\n\tpmi2", None),
        ("Intel MPI", "", "\tpmi2", None),
    ],
)
def test_the_slurm_type_suits_the_library(
    monkeypatch, tmp_path, request, name, build, listing, choice
):
    stand_ins.install(monkeypatch, tmp_path, srun=f"echo '{listing}'")
    slurm_types.cache_clear()
    request.addfinalizer(slurm_types.cache_clear)
    found = MpiLibrary(name, "5.0", "/lib/libmpi.so", build)
    if choice:
        assert slurm_type(found) == choice
    else:
        with pytest.raises(SlurmError, match=rf"{name} 5.0 needs .* offers .*pmi2"):
            slurm_type(found)


@pytest.mark.parametrize(
    ("layout", "hosts"), [("a:1,b:3", "a,b,b,b -ppn 1"), ("a:4,b:2", "a,a,b -ppn 2")]
)
def test_intels_launcher_gets_its_counts_by_repeated_hosts(monkeypatch, tmp_path, layout, hosts):
    stand_ins.install(monkeypatch, tmp_path, mpiexec="echo 'Intel(R) MPI Library for Linux* OS'")
    launch = hosts_launch(layout_of(layout), "mpiexec", heterogeneous=False)
    assert f"-hosts {hosts} -n" in " ".join(launch.argv)
    assert launch.env["I_MPI_JOB_RESPECT_PROCESS_PLACEMENT"] == "0"
