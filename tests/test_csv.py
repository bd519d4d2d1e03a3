"""CSV as loggers, spreadsheets and R write it."""

import gzip

import duckdb
import pytest

import streamjoin as sj
from tests.reading import read, run, write
from tests.support import T, public_data

CLEAN = f"ts,room,value\n{T},lab,21.5\n{T + 1000},hall,-3\n{T + 2000},lab,\n"
ROWS = [
    {"ts": T, "room": "lab", "value": 21.5},
    {"ts": T + 1000, "room": "hall", "value": -3},
    {"ts": T + 2000, "room": "lab", "value": None},
]
MEANS = ["--key", "room", "--time", "ts", "--window", "1h", "--agg", "count,mean:value"]
WINDOW = {"window_start": T, "window_end": T + 3_600_000}
RESULTS = [
    {"room": "hall", **WINDOW, "count": 1, "value_mean": -3},
    {"room": "lab", **WINDOW, "count": 2, "value_mean": 21.5},
]


def each_line(change):
    return "".join(change(i, line) + "\n" for i, line in enumerate(CLEAN.splitlines()))


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "all quoted": each_line(lambda _, line: '"' + line.replace(",", '","') + '"'),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": '\ufeffRoom "log, März\n\nts,exported today\nsep=,\n' + CLEAN,
    "header case and spaces": CLEAN.replace("ts,room,value", " TS ,Room , VALUE"),
    "stray spaces": CLEAN.replace(",", " , "),
    "NA": CLEAN.replace(",\n", ",NA\n"),
    "NaN": CLEAN.replace(",\n", ",NaN\n"),
    "exponents": CLEAN.replace("21.5", ".215E+2").replace("-3", "-3."),
    "write.csv": each_line(lambda i, line: f'"{i or ""}",{line}'),
    "write.table": each_line(lambda i, line: f'"{i}",{line}' if i else line),
    "trailing separators": each_line(lambda _, line: line + ",,"),
    "trailing separators on rows": each_line(lambda i, line: line + "," * bool(i)),
    "comments": '# log, "v2\n' + CLEAN.replace("-3\n", f"-3\n# restart\n#a,b,c\n#{T},lab,9\n"),
    "commented header": "# " + CLEAN,
    "units": CLEAN.replace("value\n", "value\nms,,°C\n,,Avg\n"),
    "runs of spaces": "A log of ts room value\n# "
    + CLEAN.replace(",\n", ",NA\n").replace(",", "  \t ").replace("\n", " \n  "),
    "NAN": CLEAN.replace(",\n", ',"NAN"\n'),
    "another header": CLEAN.replace(
        f"{T + 1000},hall,-3", f"Value,TS,room\n-3,{T + 1000},hall\nts,room,value"
    ),
    "header again": CLEAN.replace("-3\n", "-3\nts,room,value\n"),
}


def reduced(*arguments, **options):
    results, rejects = run("reduce", *arguments, *MEANS, **options)
    assert not rejects
    return sorted(results, key=lambda row: row["room"])


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_a_clean_file_does(form, tmp_path):
    path = write(tmp_path / "in.csv", FORMS[form])
    assert reduced(path) == RESULTS
    assert read(path, tmp_path, key="room", time="ts", columns={"value": float}) == (ROWS, [])


@pytest.mark.parametrize("name", ["in.csv.gz", "IN.CSV.GZ", "in.tsv", "in.txt", "in"])
def test_names_and_compression(name, tmp_path):
    content = gzip.compress(CLEAN.encode()) if name.lower().endswith("gz") else CLEAN
    assert reduced(write(tmp_path / name, content)) == RESULTS


def test_standard_input():
    assert reduced("-", stdin=FORMS["decimal commas"]) == RESULTS


def test_a_column_is_numbers_only_if_all_its_cells_are(tmp_path):
    text = "key,id,zip,mixed,note\n007,9007199254740993123,01234,1,NA\nNA,-2,5,x,+49 30\n"
    assert read(write(tmp_path / "in.csv", text), tmp_path, key="key")[0] == [
        {"key": "007", "id": 9007199254740993123, "zip": "01234", "mixed": "1", "note": None},
        {"key": "NA", "id": -2, "zip": "5", "mixed": "x", "note": "+49 30"},
    ]


def test_a_word_among_decimal_commas_costs_only_its_row(tmp_path):
    text = FORMS["decimal commas"] + f"{T};lab;#DIV/0!\n"
    results, [reject] = run("reduce", write(tmp_path / "in.csv", text), *MEANS)
    assert sorted(results, key=lambda row: row["room"]) == RESULTS
    assert (reject["reason"], reject["position"]) == ("not a number: value", 5)
    assert reject["raw"] == f"{T};lab;#DIV/0!"


def test_a_point_among_decimal_commas_is_never_guessed(tmp_path):
    path = write(tmp_path / "in.csv", f"ts;room;value\n{T};lab;0,5\n{T};lab;1.234\n")
    with pytest.raises(sj.JobError, match=r"line 3: 1\.234 in value .* --decimal comma"):
        reduced(path)
    assert reduced(path, "--decimal", "comma")[0]["value_mean"] == 1234.5 / 2
    assert reduced(path, "--decimal", "either")[0]["value_mean"] == 1.734 / 2
    assert [row["value"] for row in read(path, tmp_path, time="ts")[0]] == ["0.5", "1.234"]


def test_one_comma_before_three_digits_needs_the_decimal_mark_named(tmp_path, caplog):
    path = write(tmp_path / "in.csv", f'ts,room,value\n{T},lab,"1,234"\n{T},lab,0.5\n')
    assert [reject["reason"] for reject in run("reduce", path, *MEANS)[1]] == [
        "not a number: value"
    ]
    assert "line 2: 1,234 in value is text: if it is a number, give --decimal" in caplog.text
    assert reduced(path, "--decimal", "point")[0]["value_mean"] == 1234.5 / 2


def test_a_damaged_row_ends_with_its_line(tmp_path):
    text = 'id,note\n1,"two\nlines"\n2,"cut sho\n3,"fine"\n4,a,b\n5\n6,5" pipe\n7,"big" one\n8,"end'
    rows, rejects = read(write(tmp_path / "in.csv", text), tmp_path, key="id")
    assert [row["note"] for row in rows] == ["two\nlines", "fine", '5" pipe', '"big" one']
    assert sorted((each["position"], each["raw"], each["reason"]) for each in rejects) == [
        (4, '2,"cut sho', "a quote is not closed"),
        (6, "4,a,b", "wrong number of fields: the header has 2"),
        (7, "5", "wrong number of fields: the header has 2"),
        (10, '8,"end', "a quote is not closed"),
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_must_be_named(encoding, tmp_path):
    path = write(tmp_path / "in.csv", CLEAN.replace("hall", "Küche").encode(encoding))
    with pytest.raises(sj.JobError, match=r"is not UTF-8: give its --encoding"):
        reduced(path)
    assert [row["room"] for row in reduced(path, "--encoding", encoding)] == ["Küche", "lab"]


def test_encodings_that_are_wrong(tmp_path):
    path = write(tmp_path / "in.csv", CLEAN.replace("hall", "Küche").encode("cp1252"))
    rows, [reject] = read(path, tmp_path, {"encoding": "utf-8"}, time="ts")
    assert (len(rows), reject["reason"], reject["position"]) == (2, "not UTF-8", 3)
    with pytest.raises(sj.JobError, match="is not ascii"):
        reduced(path, "--encoding", "ascii")
    with pytest.raises(sj.JobError, match="'latin-99' is no encoding"):
        reduced(path, "--encoding", "latin-99")


def test_a_missing_or_doubled_column_is_named(tmp_path):
    path = write(tmp_path / "in.csv", "A title\n" + FORMS["semicolons"].replace("value", "temp"))
    with pytest.raises(
        sj.JobError, match="no column 'value'; its columns are 'ts', 'room', 'temp'"
    ):
        reduced(path)
    with pytest.raises(sj.JobError, match="2 columns named 'value'"):
        reduced(write(path, f"ts,room,value,value\n{T},lab,1,2\n"))
    rows, _ = read(write(path, "id,x,x,,X\n1,2,3,4,5\n"), tmp_path, key="id")
    assert rows == [{"id": "1", "x": 2, "x_3": 3, "column_4": 4, "X": 5}]


@pytest.mark.parametrize("text", ["", "\n\n", "ts,room,value", "ts,room,value\n"])
def test_a_file_without_rows(text, tmp_path):
    assert reduced(write(tmp_path / "in.csv", text)) == []


def test_a_name_with_a_comma_is_quoted(tmp_path):
    path = write(tmp_path / "in.csv", f'"Time, GMT",v\n{T},1\n')
    results, _ = run("reduce", path, "--time", '"Time, GMT"', "--window", "1h", "--agg", "sum:v")
    assert results == [{**WINDOW, "v_sum": 1}]


def test_several_files_are_one_input(tmp_path):
    first = write(tmp_path / "day-1.csv", f"ts,room,value,code\n{T + 1000},hall,-3,1\nx,lab,1,2\n")
    second = f"Day 2\nValue;Room;TS;Code;new\n21,5;lab;{T};A;1\n;lab;{T + 2000};B;2\n1;;{T};C;3\n"
    second = write(tmp_path / "day-2.csv", second)
    for given in ([tmp_path / "day-*.csv"], [first, second], [f"a={first}", f"a={second}"]):
        results, rejects = run("reduce", *given, *MEANS)
        assert sorted(results, key=lambda row: row["room"]) == RESULTS
        assert [each["position"] for each in rejects] == [
            {"file": str(first), "line": 3},
            {"file": str(second), "line": 5},
        ]
    rows, _ = read([first, second], tmp_path, key="room", time="ts")
    assert [(row["code"], row["new"]) for row in rows] == [("1", None), ("A", 1), ("B", 2)]
    joined, _ = run("join", tmp_path / "day-*.csv", f"b={second}", "--key", "room")
    assert {"day_code", "b_Code"} <= joined[0].keys()
    with pytest.raises(sj.JobError, match=r"there is no file .*night-\*"):
        reduced(tmp_path / "night-*.csv")


def test_the_occupancy_data():
    window = ["--time", "date", "--window", "1h", "--agg", "count,mean:Temperature"]
    results, rejects = run("reduce", public_data("occupancy.csv"), *window)
    assert (len(results), results[0]["count"], rejects) == (45, 41, [])
    assert results[0]["Temperature_mean"] == pytest.approx(23.6571, abs=1e-4)


def test_the_beijing_data():
    pattern = public_data("PRSA_Data_Dongsi_20130301-20170228.csv").with_name("PRSA_*.csv")
    window = ["--time", "year,month,day,hour", "--window", "1d", "--agg", "mean:PM2.5"]
    results, rejects = run("reduce", pattern, "--key", "station", *window)
    query = f"""SELECT station, make_date(year, month, day)::TEXT, avg("PM2.5")
                FROM read_csv('{pattern}', nullstr = 'NA') GROUP BY ALL"""
    expected = {(station, day): mean for station, day, mean in duckdb.sql(query).fetchall()}
    found = {(row["station"], row["window_start"][:10]): row["PM2.5_mean"] for row in results}
    assert (found, rejects) == (pytest.approx(expected), [])


def test_the_squirrel_data():
    files = [public_data(f"squirrel_{name}.csv") for name in ("sightings", "hectares")]
    results, rejects = run("join", *files, "--key", "Hectare,Shift,Date", "--how", "full")
    assert (len(results), rejects) == (3_014 + 9 + 88, [])
    daily = ["--time", "Date", "--time-format", "%m%d%Y", "--window", "1d", "--agg", "count"]
    days, _ = run("reduce", files[0], *daily)
    assert (days[0]["window_start"][:10], sum(day["count"] for day in days)) == (
        "2018-10-06",
        3_023,
    )


def test_the_norris_data(tmp_path):
    rows, _ = read(public_data("norris.csv"), tmp_path)
    assert (len(rows), rows[1]) == (36, {"y": 338.8, "x": 337.4})


@pytest.mark.parametrize(
    ("layout", "text", "expected"),
    [
        ("%Y %j %H%M", "2026 32 105", "2026-02-01T01:05"),
        ("%Y %j %H%M", "2026 32 5", "2026-02-01T00:05"),
        ("%H%M%S %d.%m.%Y", "10203 1.2.2026", "2026-02-01T01:02"),
        ("%Y%m%dT%H%M", "20260201T1005", "2026-02-01T10:05"),
    ],
)
def test_fields_that_run_together_are_read_by_their_widths(layout, text, expected):
    minutes = sj.source("in", time="t", time_format=layout).reduce("1m", n=sj.count())
    assert minutes.collect([{"t": text}])["window_start"].item().startswith(expected)


def test_a_date_that_lacks_a_digit_is_not_guessed():
    job = sj.Job("j", {"out": sj.source("days", time="t", time_format="%Y%m%d")})
    results = job.collect(days=[{"t": "20261101"}, {"t": "2026111"}])
    assert (len(results["out"]), len(results.rejects)) == (1, 1)
