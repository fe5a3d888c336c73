"""One study whose calls use files, programs and variables in many ways, started several times."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import h5py
import pytest
from studies import Study

from ranktide.workers.uses.files import LARGE_BYTES

pytestmark = pytest.mark.slow

STUDY = """
import ctypes, dataclasses, importlib, json, linecache, multiprocessing, sqlite3
import subprocess, tempfile
import numpy as np
import loaders, others

HERE = Path(os.environ["STUDY_FOLDER"])

def ran(name, value):
    mark(name)
    return str(value).strip()

@dataclasses.dataclass
class Case:
    files: dict

@command
def binary(): return ran("binary", context().execute([HERE / "linked"]).stdout.read_text())
@command
def wrapper(): return ran("wrapper", context().execute([HERE / "wrap.sh"]).stdout.read_text())
@command
def on_path(): return ran("on_path", context().execute(["tide-solver"]).stdout.read_text())
@command
def script():
    return ran("script", context().execute([sys.executable, HERE / "main.py"]).stdout.read_text())
def child(): return ran("child", subprocess.check_output(["./inner.sh"], text=True))
def nested(case): return ran("nested", loaders.read_unobserved(case.files["mesh"][0]))
def passed_on(path): return ran("passed_on", loaders.read_unobserved(path))
def choose(): return "data/chosen"
def numbers(): return ran("numbers", np.loadtxt("data/numbers", dtype=str))
def hdf5(number):
    import h5py
    with h5py.File(f"data/{number}.hdf") as file:
        return ran("hdf5", file.attrs["value"])
def table(): return ran("table", read_table("data/table.csv")[0]["value"])
def optional():
    try:
        return ran("optional", open("data/optional").read())
    except FileNotFoundError:
        return ran("optional", "one")
def in_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return ran(method, pool.apply(loaders.read, ["data/pool"]))
@task(ranks=2)
def last_rank():
    text = context().comm.bcast(context().rank and open("data/rank").read(), root=1)
    return text if context().rank else ran("last_rank", text)
def variable(): return ran("variable", os.getenv("TIDE_VALUE"))
def from_a_copy(): return ran("from_a_copy", dict(os.environ)["TIDE_VALUE"])
def as_bytes(): return ran("as_bytes", os.getenvb(b"TIDE_VALUE").decode())
def in_run_folder(): return ran("in_run_folder", open("runs/study/mine").read())
def database():
    rows = sqlite3.connect("file:data/db?mode=ro", uri=True).execute("select * from t")
    return ran("database", rows.fetchone()[0])
def unless_it_exists():
    try:
        open("data/exists", "x")
    except FileExistsError:
        return ran("unless_it_exists", open("data/exists").read())
def loads_library():
    value = ctypes.CDLL("./libouter.so").outer
    value.restype = ctypes.c_char_p
    return ran("loads_library", value().decode())
@command
def own_search_path():
    return ran("own_search_path", context().execute([HERE / "search.sh"]).stdout.read_text())
def renamed_cache(i): return ran(f"renamed_cache {i}", loaders.cached_fetch("data/renamed"))
def nested_cache(i): return ran(f"nested_cache {i}", loaders.in_a_nested_dict())
def singleton(i): return ran(f"singleton {i}", loaders.settings().value)
def handed_over(i): return ran(f"handed_over {i}", loaders.through_helpers())
def by_line(i): return ran(f"by_line {i}", linecache.getline("data/lines", 1))
@task(batch=1)
def kept_argument(items, table):
    if not table:
        table["value"] = open("data/kept").read()
    return [ran(f"kept_argument {items[0]}", table["value"])]
def memoised(i): return ran(f"memoised {i}", loaders.memoised())
def in_a_global(i): return ran(f"in_a_global {i}", loaders.in_a_global())
def at_import(i):
    import late
    return ran(f"at_import {i}", late.VALUE)
def left_open(i): return ran(f"left_open {i}", loaders.read_open_file())
def by_name(name):
    return ran("by_name", importlib.import_module(name).VALUE)
def large():
    with open("data/large", "rb") as file:
        file.seek(1 << 20)
        return ran("large", file.read(3).decode())
def dependant(value): return ran("dependant", value)
def own_file(i): return ran(f"own_file {i}", others.constant() and open(f"own{i}").read())

def innocent(log, made):
    os.environ.copy(), dict(os.environ), os.environ.get("SLURM_JOB_ID"), os.getenv("TMPDIR")
    open("/etc/passwd").read()
    open(os.path.join(tempfile.gettempdir(), "staged")).read()
    os.listdir("data")
    with open(log, "a") as file:
        file.write("x")
    os.system(f"sleep 0.02; date +%N > {made}")
    open(made).read()
    import inspect; inspect.getsource(others.unrelated)
    return ran("innocent", "")

def build():
    subprocess.run(["cc", "-o", "built", "empty.c"], check=True)
    mark("build")
@task(retries=1)
def restarts():
    if context().attempt == 1:
        Path("restart").write_text("1")
        time.sleep(0.02)
        raise OSError("as planned")
    return ran("restarts", Path("restart").read_text())
def save_model(round):
    import h5py
    with h5py.File("model", "w") as file:
        file.attrs["round"] = round
def load_model(round):
    import h5py
    with h5py.File("model") as file:
        return ran("load_model", file.attrs["round"])

@workflow
def study(run):
    simple = binary, wrapper, on_path, script, child, numbers, table, optional, last_rank
    simple += from_a_copy, as_bytes, in_run_folder, database, unless_it_exists
    simple += loads_library, own_search_path
    futures = {f.__name__: run.submit(f) for f in (*simple, variable, large)}
    futures["nested"] = run.submit(nested, Case({"mesh": ["data/nested"]}))
    futures["passed_on"] = run.submit(passed_on, run.submit(choose))
    futures["by_name"] = run.submit(by_name, "helper")
    futures |= {method: run.submit(in_pool, method) for method in ("fork", "spawn")}
    futures["hdf5"] = run.submit(hdf5, 7)
    futures["dependant"] = run.submit(dependant, futures["numbers"])
    values = {name: future.result() for name, future in futures.items()}
    caches = renamed_cache, nested_cache, singleton, handed_over, by_line
    for cached in (memoised, in_a_global, at_import, left_open, *caches):
        values |= {f"{cached.__name__} {i}": v for i, v in enumerate(run.map(cached, range(4)))}
    kept = run.map(kept_argument, range(6), table={})
    values |= {f"kept_argument {i}": value for i, value in enumerate(kept)}
    run.submit(build).result(), run.submit(restarts).result()
    for round in range(3):
        run.submit(save_model, round).result()
        assert run.submit(load_model, round).result() == str(round)
    list(run.map(own_file, range(4)))
    run.submit(innocent, Path("log"), "made")
    print(json.dumps(values))
"""

PLAIN_FILES = "nested", "chosen", "numbers", "pool", "rank", "memoised", "global", "late", "open"
PLAIN_FILES += "exists", "renamed", "inner", "singleton", "handed", "lines", "kept"

LOADERS = """
import ctypes, functools, os
_CACHE = {}
_OPEN = open("data/open")
def read_open_file(): return os.pread(_OPEN.fileno(), 99, 0).decode()
def read(path): return open(path).read()
def read_unobserved(path):
    return os.read(ctypes.CDLL(None).open(os.fsencode(path), os.O_RDONLY), 99).decode()
@functools.cache
def memoised(): return read("data/memoised")
def in_a_global():
    if "mesh" not in _CACHE:
        _CACHE["mesh"] = read("data/global")
    return _CACHE["mesh"]
def fetch(path): return open(path).read()
cached_fetch = functools.lru_cache(maxsize=1)(fetch)
_BY_KIND = {"meshes": {}}
def in_a_nested_dict():
    if not _BY_KIND["meshes"]:
        _BY_KIND["meshes"]["fine"] = read("data/inner")
    return _BY_KIND["meshes"]["fine"]
class Settings:
    @functools.cached_property
    def value(self): return read("data/singleton")
@functools.cache
def settings(): return Settings()
_STORE = {}
def recall(): return _STORE.get("value")
def remember(value): _STORE["value"] = value
def through_helpers():
    if recall() is None:
        remember(read("data/handed"))
    return recall()
"""

OTHERS = """
import functools
UNUSED = open("data/late").read()
@functools.cache
def constant(): return open("constant").read()
def unrelated(): pass
"""


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def compile_c(folder, source, *flags):
    command = ["cc", "-x", "c", "-", "-x", "none", *flags]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)


def write_inputs(folder, value):
    """Everything that the study uses then gives `value`, which has three letters."""
    data = folder / "data"
    data.mkdir(exist_ok=True)
    for name in PLAIN_FILES:
        (data / name).write_text(value)
    if value != "one":
        (data / "optional").write_text(value)
    (folder / "runs" / "study").mkdir(parents=True, exist_ok=True)
    (folder / "runs" / "study" / "mine").write_text(value)
    (data / "db").unlink(missing_ok=True)
    with closing(sqlite3.connect(data / "db")) as database:
        database.execute(f"create table t as select '{value}'")
    (data / "table.csv").write_text(f"value,other\n{value},1\n")
    with h5py.File(data / "7.hdf", "w") as file:
        file.attrs["value"] = value
    with open(data / "large", "wb") as file:
        file.truncate(LARGE_BYTES + 1)
        file.seek(1 << 20)
        file.write(value.encode())
    write_program(folder / "inner.sh", f"echo {value}")
    write_program(folder / value / "tide-solver", f"echo {value}")
    (folder / "helper.py").write_text(f"VALUE = {value!r}\n")
    library = f'const char *value(void) {{ return "{value}"; }}'
    compile_c(folder, library, "-shared", "-fPIC", "-o", "libvalue.so")


def start(study, value, job, *flags):
    temporary = study.folder / f"job{job}"
    temporary.mkdir()
    (temporary / "staged").write_text(str(job))
    env = {
        "TIDE_VALUE": value,
        "TIDE_UNREAD": str(job),
        "TMPDIR": str(temporary),
        "PATH": f"{study.folder / value}:{os.environ['PATH']}",
    }
    done = study.run("--cpus=2", *flags, env=env)
    shutil.rmtree(temporary)
    done.values = json.loads(done.stdout)
    return done


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_call_runs_again_exactly_when_something_that_it_used_has_changed(tmp_path):
    study = Study(tmp_path, STUDY)
    (tmp_path / "loaders.py").write_text(LOADERS)
    (tmp_path / "others.py").write_text(OTHERS)
    (tmp_path / "late.py").write_text("VALUE = open('data/late').read()\n")
    (tmp_path / "main.py").write_text("import helper\nprint(helper.VALUE)\n")
    write_program(tmp_path / "wrap.sh", 'exec "$(dirname "$0")/inner.sh"')
    for name in ("constant", "log", "made", *(f"own{i}" for i in range(4))):
        (tmp_path / name).write_text(name)
    write_inputs(tmp_path, "one")
    main = "int puts(const char *); const char *value(void); int main() { puts(value()); }"
    compile_c(tmp_path, main, "-L.", "-lvalue", f"-Wl,-rpath,{tmp_path}", "-o", "linked")
    compile_c(tmp_path, main, "-L.", "-lvalue", "-o", "unlinked")
    write_program(tmp_path / "search.sh", 'D=$(dirname "$0")\nLD_LIBRARY_PATH="$D" "$D/unlinked"')
    outer = "const char *value(void); const char *outer(void) { return value(); }"
    flags = "-shared", "-fPIC", "-L.", "-lvalue", f"-Wl,-rpath,{tmp_path}"
    compile_c(tmp_path, outer, *flags, "-o", "libouter.so")
    (tmp_path / "empty.c").write_text("int main() {}")
    write_program(tmp_path / "built", "an older build")
    first = start(study, "one", 1)
    assert set(first.values.values()) == {"one"}

    write_inputs(tmp_path, "one")  # the same content, with new times
    (tmp_path / "data" / "unread").touch()
    (tmp_path / "log").unlink()
    (tmp_path / "restart").unlink()
    (tmp_path / "made").write_text("by hand")
    (tmp_path / "own2").write_text("edited")
    study.edit("def unrelated", "# a comment\ndef unrelated", "others.py")
    second = start(study, "one", 2)
    assert second.ran == ["own_file 2"]
    assert "own_file runs again, because the file own2 has changed." in second.stderr

    write_inputs(tmp_path, "two")
    third = start(study, "two", 3)
    assert {name: value for name, value in third.values.items() if value != "two"} == {}
    assert third.ran == sorted(third.values), third.stderr
    for change in (
        f"binary runs again, because the shared library {tmp_path}/libvalue.so has changed.",
        "variable runs again, because the variable TIDE_VALUE has changed.",
        "optional runs again, because the file data/optional has appeared.",
    ):
        assert change in third.stderr
    assert start(study, "two", 4).ran == []
