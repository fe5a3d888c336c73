"""Tables as solvers and scripts write them."""

import math

import numpy as np
import pytest

from ranktide.orchestrator import read_table

VALUES = [[0.25, -40.0], [1e-120, 7.0]]
ROWS = [{"dt": dt, "T": t} for dt, t in VALUES]


@pytest.fixture
def read(tmp_path):
    def read_text(text, file="table.dat", **options):
        (tmp_path / file).write_bytes(text.encode())
        return read_table(tmp_path / file, **options)

    return read_text


@pytest.mark.parametrize("comments", ["# ", "#", "% ", "%", ""])
@pytest.mark.parametrize("delimiter", [" ", "\t", "   "])
@pytest.mark.parametrize("file", ["table.txt", "table.csv"])
def test_what_savetxt_writes(tmp_path, comments, delimiter, file):
    header = f"dt{delimiter}T"
    np.savetxt(tmp_path / file, VALUES, delimiter=delimiter, header=header, comments=comments)
    assert read_table(tmp_path / file) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "# dt,T\n0.25,-40.0\n1e-120,7\n",
        "# dt T\n0.25,-40.0\n1e-120,7\n",
        "# dt, T\n0.25 -40.0\n1e-120 7\n",
        "# dt;T\n0,25;-40,0\n1e-120;7\n",
        "# A sweep, 3 May\n# dt T\n# [s] [K]\n# -----\n# 9 9\n0.25 -40.0\n1e-120 7\n# The end\n",
        "#Two words\n dt T\r\n\r\n 0.25 -40.0 \r\n#1 2\r\n 1e-120 7",
        "dt\t\tT\n0.25 \t-40.0\n1e-120\t\t7\n",
        "dt T # s, K\n0.25 -40.0 # base, cold\n1e-120 7 !hot\n",
        "    dt    T\n  0.2500D+00 -4.0Q+01\n  0.1000-119  07.\n",
        '"dt" "T"\n0,25 -40,0\n1e-120 7\n',
    ],
)
def test_other_layouts(read, text):
    assert repr(read(text)) == repr(ROWS)


def test_dakota_with_text_and_fortran_logicals(read):
    text = "%eval_id interface a b\n1 NO_ID T .FALSE.\n2 'my solver' F .t.\n"
    assert repr(read(text)) == repr(
        [
            {"eval_id": 1, "interface": "NO_ID", "a": True, "b": False},
            {"eval_id": 2, "interface": "my solver", "a": False, "b": True},
        ]
    )


@pytest.mark.parametrize(
    "text", ["0.25 -40.0\n1e-120 7\n", "# p q\n.25,-40.0\n1e-120,7\n", "dt T\n.25 -40.\n1e-120 7"]
)
def test_names_serve_a_file_without_a_header(read, text):
    assert read(text, names=("dt", "T")) == ROWS


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("wall temperature\n300\n", [{"wall temperature": 300}]),
        ("case name\nrun 1\nrun 2\n", [{"case name": "run 1"}, {"case name": "run 2"}]),
        ("#id,%RH\n#1,40\n", [{"#id": "#1", "%RH": 40}]),
        ("#id\nx\ny\n", [{"id": "x"}, {"id": "y"}]),
        ("#id\tx\n#1\t2\nref\t3\n", [{"#id": "#1", "x": 2}, {"#id": "ref", "x": 3}]),
        ("case rate\nbase 1.5\n", [{"case": "base", "rate": 1.5}]),
        ("a,b\nF,T\n", [{"a": False, "b": True}]),
        ("a b\n1 F\n", [{"a": 1, "b": False}]),
        ('a,b,c\n"F","5 min",1\n', [{"a": "F", "b": "5 min", "c": 1}]),
        ("a,b,c\n1st order,316L,007\n", [{"a": "1st order", "b": "316L", "c": "007"}]),
        ("x\n1e3\n05\n", [{"x": 1000.0}, {"x": 5.0}]),
        ("T F\n1 2\n", [{"T": 1, "F": 2}]),
        ("# a b\nT F\n", [{"a": True, "b": False}]),
        ("# x\n1 # base\n2\n", [{"x": 1}, {"x": 2}]),
        ("x\n05.0\n10\n-Infinity\n", [{"x": 5.0}, {"x": 10.0}, {"x": -math.inf}]),
        ("x\n-05\n05\n", [{"x": -5}, {"x": 5}]),
        (
            "a,b,c,d\n2D,64x64,1.2.3,2024-01-05\n",
            [{"a": "2D", "b": "64x64", "c": "1.2.3", "d": "2024-01-05"}],
        ),
    ],
)
def test_names_text_and_numbers_are_told_apart(read, text, rows):
    assert repr(read(text, "table.csv")) == repr(rows)


@pytest.mark.parametrize(
    ("text", "names", "words"),
    [
        ("1.5 300\n2.5 400\n", None, r"line 1 is a row of values.*names="),
        ("01 02\n03 04\n", None, "row of values"),
        ("1,5;2,5\n3,5;4,5\n", None, "row of values"),
        ("x1 -3.14 3.14\nx2 0 1\n", None, "row of values"),
        ("T F\nF F\n", None, "the logical T"),
        ("# A sweep of walls\n1 2\n", None, "row of values"),
        ("# seed=3 n=2\n1 2\n", None, "row of values"),
        ("# Created 2024-01-31\n1 2\n", None, "row of values"),
        ("steel 007\nbrass 008\n", None, "row of values"),
        ("a\tb\n1\t2\n#2\t4\n", None, "line 3 has '#2' among the numbers"),
        ("a b\n1 2\n#DIV/0! 4\n", None, "line 3 has '#DIV/0!' among the numbers"),
        ("element,z\nF,9\nF,9\n", None, "'element' has only F .* Write false, or"),
        ('"a","b"\n"1","300 K"\n', None, "only looks like numbers"),
        ("a b\n1 (1.0,2.0)\n", None, "only looks like numbers"),
        ("# a b\nx y\nz w\n", None, "could be the header"),
        ("a b c\n1 2 3\n1 3\n", None, "line 3 has 2 values for 3 names"),
        ("a b\n1 *******\n", None, "only looks like numbers"),
        ("a b\n1 .true.\n2 yes\n", None, "line 3 has 'yes' among the logicals"),
        ("a;b\n1,5;300\n2,5;4.000\n", None, "line 3 has 4.000 in 'b'"),
        ("1 2 3\n", ["a", "b"], "names= gives 2"),
        ("p q\n1 2\n", ["a", "b"], "line 1 has 'p' among the numbers"),
        ("1 2\n", ["a", "a"], "two columns"),
    ],
)
def test_what_cannot_be_told_is_refused(read, text, names, words):
    with pytest.raises(ValueError, match=words):
        read(text, names=names)


@pytest.mark.parametrize(
    "cell",
    [
        *("7 # base", "7! base", "5%", "300 K", "2 m/s", "1 000", "1_000", "$5", "1.0_dp", "'7"),
        *("7 (base)", "1.5±0.1", "1/3", "2x10^3", "1.5 E+03", "np.float64(1.5)", "[1.5]", "- 5"),
        *("(1.0+2.0j)", "1.5E+00-3.0E+02"),
    ],
)
def test_a_column_that_only_looks_numeric_is_refused(read, cell):
    with pytest.raises(ValueError, match=r"line 2 has .* 'b' would be text"):
        read(f"a,b\n1,{cell}\n2,{cell}\n")


def test_names_must_be_a_list(read):
    with pytest.raises(TypeError, match="a list of names"):
        read("1 2\n", names="ab")
