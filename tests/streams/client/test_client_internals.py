import hashlib
import hmac
import random
import subprocess

import pytest
import xxhash
from client_builds import HERE, SANITIZED, flags, tool


@pytest.fixture(scope="module")
def internals(tmp_path_factory):
    program = tmp_path_factory.mktemp("internals") / "internals"
    source, include = HERE / "internals.c", f"-I{flags('--dir')}"
    subprocess.run([tool("gcc"), *SANITIZED, include, source, "-o", program], check=True)
    return program


def test_hashes_match_the_libraries_at_every_length(internals):
    data = random.Random(0).randbytes(2200)
    lines = subprocess.check_output([internals, "hashes"], input=data).decode().splitlines()
    assert len(lines) == len(data) + 1
    for size, line in enumerate(lines):
        sha, mac, *by_each_unit = line.split()
        seed = int.from_bytes(data[size % 64 :][:8], "little") if size % 5 else 0
        assert sha == hashlib.sha256(data[:size]).hexdigest()
        assert mac == hmac.digest(data[:32], data[:size], "sha256").hex()
        assert set(map(int, by_each_unit)) == {xxhash.xxh3_64_intdigest(data[:size], seed)}, size


@pytest.mark.parametrize("seed", [1, 2])
def test_damaged_tickets_terms_and_frames_give_errors(internals, seed):
    rounds = 5000
    output = subprocess.check_output([internals, "fuzz", str(seed), str(rounds)], timeout=60)
    for accepted in map(int, output.split()):
        assert 0.1 * rounds < accepted < 0.9 * rounds
