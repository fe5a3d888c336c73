import json
import os
import subprocess

import pytest
from collective_rig import launch

from ranktide.collectives.tuning import measure, selection
from ranktide.collectives.tuning.selection import COLLECTIVES, Tuning

from support import BIN


def ranktide(*words, **env):
    command = [BIN / "ranktide", *words]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=150
    )


@pytest.mark.slow
@pytest.mark.every_mpi
def test_bench_saves_a_table_that_later_communicators_follow(tmp_path):
    table = tmp_path / "new folder" / "table.json"
    env = {"RANKTIDE_SELECTION": str(table)}
    done = ranktide("bench", "--ranks", "2", "--largest", "1", **env)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith(COLLECTIVES)]
    assert {row[0] for row in rows} == set(COLLECTIVES)
    for name, nbytes, latency_us, bandwidth, *_ in rows:
        factor = 1 if name in ("allreduce", "broadcast") else 0.5
        expected = factor * int(nbytes) / float(latency_us) / 1000
        assert float(bandwidth) == pytest.approx(expected, rel=0.03, abs=0.001)

    [key] = json.loads(table.read_text())
    entry = {"chunk_bytes": 2**18, "library": {"allgather": [[100, 1000]]}}
    table.write_text(json.dumps({key: entry}), "utf-8-sig")
    assert launch(2, "value_scenarios.py", "routes", env=env).stdout == "[512]\npassed\n"
    assert launch(2, "value_scenarios.py", "routes", "ab", env=env).stdout == "[]\npassed\n"


def test_a_damaged_table_is_named_and_neither_used_nor_overwritten(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKTIDE_SELECTION", str(table := tmp_path / "table.json"))
    for text in ('{"key": {"chunk_bytes": 7}}', '{"key": {"chunk_by'):
        table.write_text(text)
        with pytest.warns(RuntimeWarning, match=r"Ignoring .*table.json"):
            assert selection.saved("key") is None
        with pytest.raises(ValueError):
            selection.save("other", Tuning(2**19))
        assert table.read_text() == text


def test_only_a_clear_win_goes_to_the_library():
    assert not measure.CallTiming("allgather", 8, 4, 1.0, 0.95, 0.5).library_wins
    assert measure.CallTiming("allgather", 8, 4, 1.0, 0.7, 0.5).chosen_s == 0.7
