"""`ranktide doctor` on one machine. A run takes seconds, so unrelated faults share one."""

import os
import signal
import socket
import subprocess
import time

import psutil
import pytest
from doctor_rig import DOCTOR, Diagnosis, ruin_erasure_code, ruin_native_code, script

from ranktide.common.launch.launcher import GangLauncher
from ranktide.common.launch.layout import Node
from ranktide.orchestrator.doctor.checks import network
from ranktide.orchestrator.doctor.findings import Check, Verdict, failed
from ranktide.orchestrator.doctor.isolation import bounded, default_timeout_s
from ranktide.orchestrator.doctor.probe_messages import (
    REQUEST_VARIABLE,
    ProbeRequest,
    ReportReader,
    encode_request,
    report,
    take_request,
)
from ranktide.slurm.profiles import load_profile

from support import BIN, wait_until


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("DOCTOR_TEST", str(tmp_path))
    monkeypatch.delenv("RANKTIDE_PROFILE", raising=False)
    home = tmp_path / os.fsdecode(b"my \x1b[31m\xff folder")
    home.mkdir()
    monkeypatch.chdir(home)
    yield home
    wait_until(lambda: not descendants(), "the end of the doctor's processes")
    assert not list(home.iterdir())


def descendants():
    mine = os.environ["DOCTOR_TEST"]
    everyone = psutil.process_iter(["environ"])
    marked = [p for p in everyone if (p.info["environ"] or {}).get("DOCTOR_TEST") == mine]
    return [process for process in marked if process.pid != os.getpid()]


def doctor(*words, before="true", **env):
    argv = ["bash", "-c", f'{before} && exec "$@"', "bash", *DOCTOR, *words]
    env = os.environ | {name: str(value) for name, value in env.items()}
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
@pytest.mark.every_mpi
def test_a_login_node_passes_and_its_profile_loads(home, tmp_path):
    old = tmp_path / "old.toml"
    old.write_text('account = "a b"\ndrop = ["mem"]\n[pools.gpu]\ngpu_type = "a100"\n')
    path = f"{script(tmp_path / 'bin' / 'srun', 'exit 1').parent}:{os.environ['PATH']}"
    modules = "gcc/13:it's\"/5"
    done = doctor("--print-profile", "--profile", old, PATH=path, LOADEDMODULES=modules)
    assert done.returncode == 0, done.stderr
    for check in ("Python", "Folder", "Network", "MPI library", "MPI launcher", "Erasure code"):
        assert f"\nok    {check}: " in done.stderr
    assert "ok    Native code: in use" in done.stderr and "skip  GPUs: " in done.stderr
    assert "--time=10 '--account=a b' ranktide doctor`" in done.stderr
    assert "\x1b" not in done.stderr and "my \\x1b[31m" in done.stderr
    (new := tmp_path / "new.toml").write_text(done.stdout)
    profile = load_profile(str(new))
    assert (profile.account, profile.drop) == ("a b", ("mem",))
    assert profile.pools["gpu"].gpu_type == "a100"
    words = subprocess.check_output(["bash", "-c", f"module() {{ echo $@; }}; {profile.setup[0]}"])
    assert words == b"load gcc/13 it's\"/5\n"


@pytest.mark.slow
def test_a_broken_installation(home, tmp_path):
    ruin_native_code(site := tmp_path / "site")
    ruin_erasure_code(site)
    found = Diagnosis(doctor("--json", PYTHONPATH=site, MPI4PY_LIBMPI="/no/libmpi.so"))
    found.expect("native_code", "erasure_code", "mpi_library", skipped=["mpi_launcher"])
    found.says("native_code", "did not load", "C compiler")
    found.says("erasure_code", "libisal", "parity=0")
    found.says("mpi_library", "cannot load an MPI library", "unset MPI4PY_LIBMPI")


@pytest.mark.slow
def test_a_broken_machine(home, tmp_path):
    (public := tmp_path / f"ranktide-checkpoints-{os.getuid()}").mkdir()
    public.chmod(0o777)
    settings = {"RANKTIDE_MEMORY_DIR": tmp_path, "CUDA_VISIBLE_DEVICES": 63}
    found = Diagnosis(doctor("--json", "missing", before="ulimit -n 200", **settings))
    found.expect("limits", "folder", "gpus", "shared_memory")
    found.says("limits", "the limit is 200", "ulimit -n")
    found.says("folder", "there is no folder", "Make it")
    found.says("gpus", "1 listed, but NVIDIA's driver", "nvidia-smi")
    found.says("shared_memory", "is not private", "chmod 700")


@pytest.mark.slow
def test_broken_settings(home, tmp_path):
    (profile := tmp_path / "bad.toml").write_text('acount = "x"')
    scontrol = script(tmp_path / "bin" / "scontrol", "echo Invalid job id specified >&2; exit 1")
    # It starts copies that know nothing of each other, as another MPI's launcher does.
    alien = script(tmp_path / "mpiexec", '[ "$1" = -n ] || exit; shift 2; "$@" & "$@"; wait')
    settings = {"PATH": f"{scontrol.parent}:{os.environ['PATH']}", "SLURM_JOB_ID": 7}
    settings |= {"RANKTIDE_LAUNCHER": alien, "RANKTIDE_NATIVE": 0}
    done = doctor("--profile", profile, **settings)
    marks = [line.partition(":")[0] for line in done.stdout.splitlines() if line[:4] == "FAIL"]
    assert done.returncode == 1
    assert marks == ["FAIL  Profile", "FAIL  Slurm", "FAIL  MPI launcher"], done.stdout
    assert "Did you mean 'account'?" in done.stdout and "open a new shell" in done.stdout
    assert "each is rank 0" in done.stdout and "the automatic choice works here" in done.stdout
    assert "warn  Native code: not in use, so collectives run on numpy" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("3 failed")


@pytest.mark.slow
def test_an_interrupted_doctor_leaves_nothing(home, tmp_path):
    started = tmp_path / "started"
    stuck = script(
        tmp_path / "mpiexec", f'[ "$1" = -n ] || exit; touch {started}; setsid sleep 600'
    )
    env = os.environ | {"RANKTIDE_LAUNCHER": str(stuck)}
    with subprocess.Popen([BIN / "ranktide", "doctor"], env=env) as process:
        wait_until(started.exists, "the launcher", 120)
        assert descendants()
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


def test_a_probe_that_hangs_crashes_or_raises_is_a_finding(tmp_path):
    def raises():
        raise OSError("no driver")

    def outcome(probe, limit_s=60):
        findings = bounded(Check.GPUS, probe, limit_s, "Mend it.")
        assert findings[-1].verdict is Verdict.FAILED and "Mend it." in findings[-1].remedy
        return [finding.text for finding in findings]

    assert outcome(lambda: time.sleep(600), 0.1) == ["the probe gave no answer within 0.1 s"]
    assert "SIGKILL" in outcome(lambda: signal.raise_signal(signal.SIGKILL))[0]
    assert outcome(raises) == ["OSError: no driver"]


@pytest.mark.parametrize(("load", "timeout_s"), [(0, 60), (16, 60), (80, 300), (9000, 600)])
def test_a_crowded_machine_gets_longer_but_not_for_ever(monkeypatch, load, timeout_s):
    monkeypatch.setattr(os, "getloadavg", lambda: (load, 0, 0))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert default_timeout_s() == timeout_s


@pytest.mark.slow
def test_a_driver_that_hangs_before_any_probe(home, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    stuck = script(tmp_path / "bin" / "nvidia-smi", "sleep 600")
    done = doctor("--timeout=1", "--json", PATH=f"{stuck.parent}:{os.environ['PATH']}")
    Diagnosis(done).says("gpus", "no answer within 1 s", "nvidia-smi")


def test_a_request_for_a_huge_job_fits_a_variable(monkeypatch):
    nodes = [Node(f"nid{2 * number:06}", 128, 512_000, 4, 0) for number in range(30_000)]
    request = ProbeRequest("inspect", "", "", 1, nodes, True, GangLauncher(()), "\udcff", "", "")
    monkeypatch.setenv(REQUEST_VARIABLE, encode_request(request))
    subprocess.run(["true"], check=True)
    assert take_request() == request


def test_long_reports_survive_interleaving_and_noise(capfdbinary, monkeypatch):
    lines = {}
    for node in ("a", "b"):
        monkeypatch.setattr(socket, "gethostname", lambda node=node: node)
        request = ProbeRequest("inspect", "", "", 1, [], True, GangLauncher(()), "", None, None)
        report(request, [failed(Check.FOLDER, f"{node}\n\udcff é" * 500, "remedy")], last=True)
        lines[node] = capfdbinary.readouterr().out.splitlines(keepends=True)
    assert max(map(len, lines["a"])) < 1024 and len(lines["a"]) > 10
    mixed = b"".join(a + b"prolog \xff\n" + b for a, b in zip(*lines.values(), strict=True))
    reader = ReportReader()
    reports = [r for start in range(0, len(mixed), 99) for r in reader.feed(mixed[start:][:99])]
    texts = {node: said.findings[0].text for node, said in reports}
    assert texts == {node: f"{node}\n\udcff é" * 500 for node in "ab"}


@pytest.mark.parametrize("nodes", [2, 3, 32, 33, 64, 1000, 4097])
def test_small_jobs_try_every_pair_and_large_ones_a_sample(nodes):
    offsets = network.offsets(nodes)
    assert {1, nodes - 1} <= set(offsets) <= set(range(1, nodes))
    assert len(set(offsets)) == nodes - 1 if nodes <= 32 else len(offsets) <= 14
