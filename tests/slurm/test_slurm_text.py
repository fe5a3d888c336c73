import math
import subprocess
import sys
from random import Random

import pytest

from ranktide.slurm import text
from ranktide.slurm.errors import SlurmError


@pytest.mark.parametrize(
    ("hostlist", "hosts"),
    [
        ("n[1,2]", "n1 n2"),
        ("a,b[001,003],c", "a b001 b003 c"),
        ("r[0-1]_b[0-1]", "r0_b0 r0_b1 r1_b0 r1_b1"),
        ("d05-[41-42]", "d05-41 d05-42"),
        ("n[08-10]", "n08 n09 n10"),
        ("n[8-10]", "n8 n9 n10"),
        ("n[01-02]-ib", "n01-ib n02-ib"),
        ("a b\tc\nd", "a b c d"),
        ("t[2,1-2]", "t2 t1 t2"),
        ("", ""),
    ],
)
def test_hostlists(hostlist, hosts):
    assert text.expand_hostlist(hostlist) == hosts.split()


@pytest.mark.parametrize(
    "hostlist",
    ["n[1-", "n1]", "n[3-1]", "n[]", "n[a]", "n[[1]]", "n[1-99999999999]", "a[1-999]b[1-999]"],
)
def test_a_bad_hostlist_is_quoted(hostlist):
    with pytest.raises(SlurmError) as raised:
        text.expand_hostlist(hostlist)
    assert repr(hostlist) in str(raised.value)


def random_hostlist(rng):
    def numbers():
        low, width = rng.choice([0, 1, 7, 8, 97, 998]), rng.randint(1, 4)
        high = f"-{low + rng.randint(0, 4):0{width}}" if rng.random() < 0.7 else ""
        return f"{low:0{width}}{high}"

    def name():
        prefixes = rng.sample(["n", "d05-", "_b", "gpu-a", "x.y"], rng.randint(1, 2))
        if rng.random() < 0.2:
            return prefixes[0] + rng.choice(["z", "7", "007"])
        groups = (",".join(numbers() for _ in range(rng.randint(1, 3))) for _ in prefixes)
        return "".join(f"{prefix}[{group}]" for prefix, group in zip(prefixes, groups, strict=True))

    return ",".join(name() for _ in range(rng.randint(1, 3)))


def test_hostlists_agree_with_scontrol(testbed):
    rng = Random(0)
    hostlists = [random_hostlist(rng) for _ in range(100)]
    hostlists += [text.compress_hostlist(text.expand_hostlist(item)) for item in hostlists]
    loop = "for list; do echo $(scontrol show hostnames $list); done"
    expected = testbed.exec("sh", "-fc", loop, "sh", *hostlists).stdout.splitlines()
    assert [" ".join(text.expand_hostlist(item)) for item in hostlists] == expected
    assert expected[:100] == expected[100:]


def test_a_large_job_fits_a_command_line():
    assert text.compress_hostlist(f"nid{n:06}" for n in range(20_000)) == "nid[000000-019999]"


def test_counts():
    assert text.expand_counts("4(x2)") == [4, 4]
    assert text.expand_counts("40,8") == [40, 8]
    assert text.expand_counts("72(x2),36") == [72, 72, 36]
    with pytest.raises(SlurmError, match="4x2"):
        text.expand_counts("4x2")


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("gpu:8(S:0-3)", 8),
        ("gpu:a:3(IDX:0,4-5)", 3),
        ("gpu:a:2,gpu:b:2", 4),
        ("(null)", 0),
        ("", 0),
        ("gpu", 1),
        ("gpu:a100", 1),
        ("gpu:1k", 1024),
        ("gpu(CNT:2)", 2),
        ("gpu:(null):2(IDX:0-1)", 2),
        ("gpu:1g.5gb:7(IDX:0-6),shard:8,gpumem:4G", 7),
        ("gres:gpu:2", 2),
        ("cpu=4,gres/gpu:a100=2", 2),
    ],
)
def test_gres(gres, gpus):
    assert text.count_gpus(gres) == gpus


@pytest.mark.parametrize(
    ("time", "seconds"),
    [
        *[("5", 300), ("1:30", 90), ("1:60:15", 7215), ("1-2", 93_600), ("1-2:30", 95_400)],
        *[("1-0:0:1", 86_401), ("0:00", 0)],
        *[("-1", math.inf), ("infinite", math.inf), ("UNLIMITED", math.inf)],
        *[("INVALID", None), ("NOT_SET", None), ("Partition_Limit", None)],
    ],
)
def test_durations(time, seconds):
    assert text.parse_duration(time) == seconds


def test_limits_round_up_and_zero_is_none():
    assert text.parse_time_limit("1:30") == 120
    assert text.parse_time_limit("0") == math.inf


@pytest.mark.parametrize("time", ["60:", "", " 5", "5 ", "2h", "1:2:3:4", "INVALID"])
def test_bad_limits(time):
    with pytest.raises(SlurmError, match="1:30:00"):
        text.parse_time_limit(time)


def test_memory():
    sizes = ["4000", "1025K", "16g", "16GB", "1T", "0"]
    assert list(map(text.parse_memory_mb, sizes)) == [4000, 2, 16_384, 16_384, 2**20, 0]
    for size in ("1.5G", "4GiB", "", "-1"):
        with pytest.raises(SlurmError, match="whole number"):
            text.parse_memory_mb(size)


def test_the_package_imports_only_the_standard_library():
    code = """
import sys
before = set(sys.modules)
from ranktide.slurm import allocation, profiles
from ranktide.slurm.batch import queue, script
from ranktide.slurm.launch import launcher
launcher.find_library()
ours = "ranktide.slurm", "ranktide.common"
new = {name for name in set(sys.modules) - before if not name.startswith(ours)}
print(*sorted(name for name in new if name.split(".")[0] not in sys.stdlib_module_names))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() in ([], ["ranktide"])
