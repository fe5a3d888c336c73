import pytest

from ranktide.orchestrator import read_table

CLEAN = "case,steps,wall,viscous,mesh\ncold é,10,1.5,true,007\nhot,20,-2e3,false,120\n"
ROWS = [
    {"case": "cold é", "steps": 10, "wall": 1.5, "viscous": True, "mesh": "007"},
    {"case": "hot", "steps": 20, "wall": -2000.0, "viscous": False, "mesh": "120"},
]
SAVED = {
    "clean": CLEAN,
    "Excel": "\ufeff" + CLEAN.replace("\n", ",,\r\n").replace("true", "TRUE") + ",,,,,,\r\n",
    "European Excel": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "old Mac": CLEAN.replace("\n", "\r").rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": "\n# The sweep, in K\n" + CLEAN.replace(",", " ,\t ").replace("\n", "  \n\n"),
    "quoted": '"' + CLEAN.rstrip().replace(",", '", "').replace("\n", '"\n"') + '"',
    "pandas index": "," + CLEAN.replace("cold", "0,cold").replace("hot", "1,hot"),
    "pasted": CLEAN.replace("-2e3", "\N{MINUS SIGN}2D+3\N{NO-BREAK SPACE}"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_reads_as_a_clean_one(tmp_path, form):
    (tmp_path / "table.csv").write_bytes(SAVED[form].encode())
    assert repr(read_table(tmp_path / "table.csv")) == repr(ROWS)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (b"", "no header"),
        (b"1,2\n3,4\n", "the header has the number 1"),
        (b"a,b\n1,2\n#N/A,4\n", "line 3 has '#N/A'"),
        (b"a,b\nx,2\nTotal,2\n", "row of totals"),
        (b"a,a\n1,2\n", "two columns are named 'a'"),
        (b"a,b\n1,2\n3\n", "line 3 has no value for 'b'"),
        (b"a,b\n1,5,2\n", "line 2 has '2' in column 3"),
        (b"a\n10\n1O\n", "line 3 has '1O' among the numbers"),
        (b"a;b\n1,000;2\n", "decimal comma or a thousands separator"),
        (b"a;b\n1,5;2\n1.5;2\n", "line 2 has '1,5'"),
        (b"a;b\n100,5;32\n1.500,75;128\n", "both points and commas"),
        (b"a,b\n", "no rows"),
        (b"Sweep\n\na,b\n1,2\n", "header is taken to be line 1"),
        (b'a,b\n1,"x\n2,y\n', "Close it"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_place(tmp_path, content, words):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(ValueError, match=f"table.csv.*{words}"):
        read_table(tmp_path / "table.csv")
