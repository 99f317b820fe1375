import csv
import io
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from record_files import read, read_skipping

import feedline as fl

CLEAN = 'id,name,price\n1,"Café, ""A""",1.5\n2,5" disk,-2\n'
ROWS = [{"id": 1, "name": 'Café, "A"', "price": 1.5}, {"id": 2, "name": '5" disk', "price": -2.0}]


@pytest.fixture
def table(tmp_path):
    def table(content, *arguments, **options):
        (tmp_path / "data.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return fl.csv(tmp_path / "data.csv", *arguments, **options)

    return table


def with_delimiter(mark):
    return CLEAN.replace(",", mark).replace(f"Café{mark}", "Café,")


SAVED = {
    "clean": (CLEAN, {}),
    "excel utf-8": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "old mac": (CLEAN.replace("\n", "\r"), {}),
    "no last newline": (CLEAN.rstrip(), {}),
    "semicolons": (with_delimiter(";"), {}),
    "tabs": (with_delimiter("\t"), {}),
    "bars": (with_delimiter("|"), {}),
    "spaces": (with_delimiter(" , "), {}),
    "excel's hint": ("sep=:\r\n" + with_delimiter(":"), {}),
    "empty rows": ("\n,,\n" + CLEAN.replace("\n", "\n\n,,\r\n"), {}),
    "empty columns": (CLEAN.replace("\n", ",,\n"), {}),
    "pandas' index": ("".join(map("{},{}\n".format, ["", 0, 1], CLEAN.splitlines())), {}),
    "title": ('Prices, "2024\r\n\r\n' + CLEAN, {"skip_lines": 2}),
    "plain title": ("Prices\n" + CLEAN, {}),
    "title from a spreadsheet": (",Prices,\n,,\n2024,,\n\n" + CLEAN, {}),
    "title with a quotation": ('"Best" prices\n# Source: us\n' + CLEAN, {}),
    "long title": ("# a remark\n" * 150 + with_delimiter("\t"), {}),
    "title with commas": ("Prices, 2024\nBy Ann, Sales\n" + with_delimiter(";").replace("1.5", "1,5"), {}),
    "title and chosen columns": ("id\n" + CLEAN, {"columns": ["id", "name", "price"]}),
    "no header": (CLEAN.partition("\n")[2], {"names": ["id", "name", "price"]}),
    "decimal comma": (with_delimiter(";").replace("1.5", "1,5"), {}),
    "decimal comma, no header": (
        with_delimiter(";").replace("1.5", "1,5").partition("\n")[2],
        {"names": ["id", "name", "price"]},
    ),
    "decimal comma and tabs": (with_delimiter("\t").replace("1.5", "1,5"), {"decimal": ","}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "unicode text": (with_delimiter("\t").encode("utf-16"), {"encoding": "utf-16"}),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("content", "options"), SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(table, content, options, stream):
    assert read(table(content, stream=stream, **options)) == ROWS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (SAVED["no header"][0], "names="),
        (SAVED["decimal comma and tabs"][0], "column 'price' .* '1,5' .* decimal="),
        (SAVED["cp1252"][0], 'line 2: .*encoding="cp1252"'),
        (SAVED["unicode text"][0], 'encoding="utf-16"'),
        ("Prices\nname,price\npen,1\n", "skip_lines"),
        ("Prices,\nname,price\npen,1\n", "skip_lines"),
        ("Prices\nname;price\npen;1\n", "skip_lines"),
        ("Prices\n1,pen,2\n2,ink,3\n", "skip_lines"),
        ("Prices,2024\n" + CLEAN, "skip_lines"),
        ("Prices,by Ann\n" + CLEAN, "skip_lines"),
        ("Prices,by Ann,final\n" + CLEAN, "skip_lines"),
        ("Prices,by Ann\nname,price\npen,1\n", "skip_lines"),
        ("Names\n\nname\nAnn\nBob\n", "skip_lines"),
        ("Images\nfile\na.jpg\nb.jpg\n", "skip_lines"),
        ("cat\ndog\ncat\n", "names="),
        ("Notes\nname\ttext\nAnn\tyes, no, maybe\nBob\tone, two, three\n", "skip_lines"),
        ("0,1\n0,2\n1,2\n", "names="),
        ("a.jpg,1,2\nb.jpg,30,40\n", "names="),
        ("a.jpg,cat\nb.jpg,dog\n", "names="),
        ("good,pos\nbad,neg\nfine,pos\n", "names="),
        ("2024-01-02,rain\n2024-01-03,sun\n", "names="),
        ("pen;1,5\nink;2,5\n", "names="),
        ("1e-3,true\n2e-3,false\n", "names="),
        ("Ann,1990,2000\nBob,1985,2001\n", "names="),
        ("a,b\nx,y\na,b\nz,w\n", "line 3: it repeats the names"),
        ("a;b\n1,234;5\n2,500;6\n", "'1,234' .* decimal="),
        ("a;b\n1.200;5\n850;6\n", "'1.200', whose point may mark decimals or thousands"),
        ("a;b\n1,5;1.200\n", "'1.200' .* decimal mark is the comma"),
        ("a;b\n1,5;2.5\n", "'1,5' .* decimal="),
        ("a;b\n1,5;1\n2,5;1\n#DIV/0!;1\n", "'#DIV/0!' is not a plain one"),
        ("a,x;b,y\n1,5;2,5\n", "delimiter may be any of"),
        ('text\tlabel\n"Great\t1\nbad\t0\nend"\t0\nok\t1\n', "line 2: .* 3 lines .* quote=None"),
        ('text\tlabel\n"Great\tpos\nend"\tneg\n', "quote=None"),
        ('n,text\r\n1,"Great\r\n2,end"\r\n3,ok\r\n', "quote=None"),
        ('text,label\n"Great,pos\nbad,neg\nend",neg\n', "quote=None"),
        ("a,b\n1.0,1.0\n,\n3.0,3.0\n", "empty_rows="),
        ("a,b\n1.0,1.0\n,\n", "empty_rows="),
        ("a\tb\n\t\n1\t1\n3\t3\n", "empty_rows="),
        ("a,b\nx,1.5\n,\ny,2.5\n", "empty_rows="),
        ("a,b\n0.5,1\n9007199254740993,1\n", "'9007199254740993', .* rounded"),
        ("a,b\n1e5,1\n12e345,1\n", "'12e345', .* too large"),
        (CLEAN + "3,short\n", "line 4: it has 2 cells, but there are 3 columns"),
        (CLEAN + "3,a,b,1\n", "line 4: it has 4 cells"),
        (CLEAN + '3,"open,1\n4,b,2\n', "line 4: it opens a quote that is never closed"),
        (CLEAN + '3,"a"b,1\n', "line 4: text follows the closing quote"),
        (CLEAN + "Total,,-0.5\n", "column 'id' has numbers, but 'Total'"),
        ('a,b\n"1,234",$5\n', "'1,234' is not a plain one"),
        ("a,a\n1,2\n", "several columns named 'a'"),
        ("a,b;c\n1,2;3\n", "delimiter may be any of"),
        ("", "it is empty"),
        (b"PK\x03\x04\x14\x00\x06\x00", "it is binary"),
    ],
)
@pytest.mark.parametrize("batched", [False, True])
def test_what_cannot_be_read_says_why(table, content, words, batched):
    with pytest.raises(fl.DataError, match=rf"data\.csv.*{words}"):
        read(table(content).batch(9) if batched else table(content))


def test_types_are_told_from_the_values(table):
    text = "n,x,gaps,flag,zip,key,word,none\n1,1,3,TRUE,01234,12345678901234567890,NA,\n-2,1e-3,N/A,false,99999,1,b,\n"
    [batch] = read(table(text).batch(2))
    assert [batch[name].dtype for name in ("n", "x", "gaps", "flag")] == [np.int64, np.float64, np.float64, np.bool_]
    np.testing.assert_equal(
        list(batch.values()),
        [
            [1, -2],
            [1, 1e-3],
            [3, np.nan],
            [1, 0],
            ["01234", "99999"],
            ["12345678901234567890", "1"],
            ["NA", "b"],
            [""] * 2,
        ],
    )


def test_chosen_columns_and_types(table):
    source = table('a,b,c\n1,"1,234",x\n', ["b", "a"], types={"a": str, "b": lambda text: int(text.replace(",", ""))})
    assert [list(row.items()) for row in read(source, workers=1)] == [[("b", 1234), ("a", "1")]]
    with pytest.raises(fl.DataError, match=r"its columns are \['a', 'b'\], not \['z'\]"):
        table("a,b\n1,2\n", ["z"])
    with pytest.raises(ValueError, match=r"types names \['z'\]"):
        table("a,b\n1,2\n", types={"z": int})


@pytest.mark.parametrize("stream", [False, True])
def test_a_late_value_is_never_cast(table, stream):
    source = table("n,s\n" + "1,a\n" * 10_000 + "1.5,a\n1_0,a\n2,a\n", stream=stream).batch(5000)
    batches, (fraction, _) = read_skipping(source)
    assert np.concatenate([batch["n"] for batch in batches]).tolist() == [1] * 10_000 + [2]
    assert "line 10002: column 'n' has '1.5'" in fraction
    assert "types={'n': float}" in fraction


def test_each_file_has_its_own_header(tmp_path):
    for name, text in {"a": "x,y\n1,2\n", "b": "y;x\n4.5;3\n", "c": "x,y,z\n5,6,7\n"}.items():
        (tmp_path / name).write_text(text)
    assert read(fl.csv(tmp_path / "[ab]")) == [{"x": 1, "y": 2}, {"x": 3, "y": 4.5}]
    assert read(fl.csv(tmp_path / "*", ["x"])) == [{"x": 1}, {"x": 3}, {"x": 5}]
    with pytest.raises(fl.DataError, match=r"c: its columns are \['x', 'y', 'z'\]"):
        read(fl.csv(tmp_path / "*"))


def test_quotes_as_plain_text(table):
    assert read(table('a\tb\n"x\ty"\n', quote=None)) == [{"a": '"x', "b": 'y"'}]


@pytest.mark.parametrize("stream", [False, True])
def test_quoted_lines_across_blocks(table, stream):
    cells = ['a,"\r\n' * count for count in (1, 87_000, 1, 400_000, 60_000, 60_000)]
    text = io.StringIO()
    csv.writer(text).writerows([["n", "text"], *enumerate(cells)])
    assert [row["text"] for row in read(table(text.getvalue(), stream=stream))] == cells


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(*[st.text('a ,;"\n\r\t\\é', max_size=6)] * 2), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    st.booleans(),
)
def test_whatever_the_csv_module_writes(tmp_path_factory, rows, delimiter, quoting, stream):
    if quoting == csv.QUOTE_MINIMAL:  # spaces around a bare cell don't count, nor do rows with nothing in them
        rows = [(f"a{first}a", second.strip(" ")) for first, second in rows]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("p", "q"), *rows])
    assert [(row["p"], row["q"]) for row in read(fl.csv(path, stream=stream))] == rows


def test_types_are_told_from_a_bounded_part_of_all_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.sources.csv._SAMPLE_BYTES", 10)
    for name, cell in {"a": "123456", "b": "123456", "c": "1.5"}.items():
        (tmp_path / name).write_text(f"n\n{cell}\n")
    rows, [error] = read_skipping(fl.csv(tmp_path / "*"))
    assert (rows, "int can't read" in error) == ([{"n": 123456}] * 2, True)


def test_a_function_that_draws_gives_the_same_batches_in_workers(table):
    source = table("n\n" + "1\n" * 1000, types={"n": lambda cell: random.random()}).batch(2)
    inline, parallel = ([batch["n"].tolist() for batch in read(source, workers=workers)] for workers in (0, 2))
    assert inline == parallel


CELLS = st.sampled_from(["", "a", " a b ", '"a"', ' "a, ""b""\n" ', '""', '5" disk', '"a"b', "\0", '"\n\0"', "a,"])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(CELLS, CELLS, st.sampled_from(["\n", "\r\n", "\r", "\n,\n"])), min_size=2, max_size=4))
def test_rows_that_are_split_together_are_as_if_split_alone(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes("".join(["p,q\n", *(f"{p},{q}{end}" for p, q, end in rows), "z,,"]).encode())
    source = fl.csv(path, delimiter=",", types={"p": str, "q": str}).shuffle()
    alone, together = (read_skipping(each, seed=0) for each in (source, source.batch(9).unbatch()))
    assert together == alone


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("country,2020,2021\nPeru,1.5,2\nChad,3,4\n", {}),
        ("id,1,2\n7,3,4\n8,5,6\n", {}),
        ("place,2020-01,2020-02\nLima,1,2\n", {}),
        ("word,count\nword,2\ncount,3\n", {}),
        ("x1,x2\na,b\n", {}),
        ("text\nhello\na;b;c\nbye\nagain\n", {}),
        ("text\n" + "hello\n" * 98 + "a;b;c\n", {}),
        ('n;a, b;c\n1;"x, y\nz, w";2\n', {"sep": ";"}),
        ("n,tags\n1,a;b;c\n2,d;e;f\n", {}),
        ('text,n\n"Dear Ann,\nthanks",1\n"one, two\nthree, four\nfive",2\n', {}),
        ('q,a\nwhy,"well\nso, there\nand, then"\n', {}),
        (",y\na.jpg,1\nb.jpg,2\n", {}),
        (",y\n1007,1\n12,2\n", {}),
        ("a;b;c\n1,234;-0,5;x,y\n2,500;;1,2,3\n", {"sep": ";", "decimal": ","}),
        ("a;b\n1,5E-03;1\n2;1\n", {"sep": ";", "decimal": ","}),
        ("item;price, net\npen;1,5\nink;2,5\n", {"sep": ";", "decimal": ","}),
        ("a, net;b, net\n1,5;2,5\n", {"sep": ";", "decimal": ","}),
        ("a;b\n1.234;5\n2.500;6\n", {"sep": ";"}),
    ],
)
def test_tables_read_as_pandas_reads_them_once_told_how(table, content, options):
    pandas = pytest.importorskip("pandas")
    expected = pandas.read_csv(io.StringIO(content), **options)
    [batch] = read(table(content).batch(100))
    pandas.testing.assert_frame_equal(pandas.DataFrame(batch), expected)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_rows_of_gaps_are_kept_or_skipped_as_asked(table, delimiter, stream):
    content = "a,b\n,\n1.0,2.0\n\n,\n3.0,4.0\n,\n".replace(",", delimiter)
    kept, skipped = (read(table(content, empty_rows=choice, stream=stream)) for choice in ("keep", "skip"))
    np.testing.assert_equal([row["b"] for row in kept], [np.nan, 2, np.nan, 4, np.nan])
    assert [row["b"] for row in skipped] == [2, 4]


def test_doubtful_quotes_are_read_as_asked(table):
    content = 'text\tn\n"a\t1\nb"\t0\n'
    assert read(table(content, quote=None)) == [{"text": '"a', "n": 1}, {"text": 'b"', "n": 0}]
    assert read(table(content, quote='"')) == [{"text": "a\t1\nb", "n": 0}]


def test_a_header_of_numbers_can_be_vouched_for(table):
    for options in {"columns": ["0", "1"]}, {"types": {"0": int}}, {"names": ["0", "1"], "skip_lines": 1}:
        assert read(table("0,1\n5,6\n", **options)) == [{"0": 5, "1": 6}]
    assert read(table(",0,1\n0,5,6\n")) == [{"0": 5, "1": 6}]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("first", "late"), [("90210", "02134"), ("1.5", "007"), ("1.5", "1234567890123456789"), ("5", "9" * 20)]
)
def test_a_late_value_never_loses_digits(table, first, late, batched, monkeypatch):
    monkeypatch.setattr("feedline.sources.csv._SAMPLE_ROWS", 3)
    content = "id,v\n" + f"{first},1\n" * 3 + f"{late},1\n"
    with pytest.raises(fl.DataError, match=rf"line 5: column 'id' has '{late}'.*types={{'id': str}}"):
        read(table(content).batch(4) if batched else table(content))
    assert read(table(content, types={"id": str}))[-1]["id"] == late
    assert read(table(content, types={"id": float}))[-1]["id"] == float(late)


def test_long_integers_beside_gaps_stay_exact(table):
    assert [row["id"] for row in read(table("id,v\n9007199254740993,1\n,2\n"))] == ["9007199254740993", ""]


def test_row_numbers_that_turn_into_names_are_not_dropped(tmp_path):
    (tmp_path / "a").write_text(",y\n0,1\n1,2\n")
    (tmp_path / "b").write_text(",y\n2,3\nx.jpg,4\n")
    batches, [error] = read_skipping(fl.csv(tmp_path / "*").batch(4))
    assert (list(batches[0]), batches[0]["y"].tolist(), "'x.jpg' in the first column" in error) == (
        ["y"],
        [1, 2, 3],
        True,
    )
    assert [row["Unnamed: 0"] for row in read(fl.csv(tmp_path / "*", types={"Unnamed: 0": str}))] == [*"012", "x.jpg"]


def test_files_with_decimal_commas_mix_with_others(tmp_path):
    (tmp_path / "a").write_text("n,x\n1,1.5\n2,2.5\n")
    (tmp_path / "b").write_text("n;x\n3;3,5\n4;4,5\n")
    [batch] = read(fl.csv(tmp_path / "*").shuffle().batch(4), workers=1)
    assert (sorted(batch["n"]), (batch["x"] - batch["n"]).tolist()) == ([1, 2, 3, 4], [0.5] * 4)
