"""Files as loggers write them: more tables, units, sentinels, no header, and awkward names."""

import json
import logging
import random
import shlex

import polars as pl
import pytest

import streamjoin as sj
from streamjoin.formats import chunks
from tests.reading import peek, read, run, write
from tests.support import T

DAY = ["--window", "1d", "--agg"]


def test_an_annotated_export_of_two_tables(tmp_path):
    notes = "#group,false,false,false,false,false,false\n#default,_result,,,,,\n"
    text = notes + ",result,table,_time,_value,room,wing\n"
    text += "".join(f",,0,2026-01-05T09:{i:02}:00Z,20,lab,east\n" for i in range(12)) + "\n"
    text += notes + ",result,table,_time,_value,floor,room\n,,1,2026-01-05T09:00:00Z,18,2,hall\n"
    path = write(tmp_path / "in.csv", text)
    rows, rejects = run("reduce", path, "--key", "room", "--time", "_time", *DAY, "count")
    assert ({row["room"]: row["count"] for row in rows}, rejects) == ({"lab": 12, "hall": 1}, [])
    rows, rejects = read(path, tmp_path)
    assert ([(row["wing"], row["floor"]) for row in rows[-2:]], rejects) == (
        [("east", None), (None, 2)],
        [],
    )


@pytest.mark.parametrize("seed", range(12))
def test_each_row_is_read_under_its_own_header_wherever_chunks_end(seed, tmp_path, monkeypatch):
    rng, lines, expected, bad = random.Random(seed), [], [], []
    monkeypatch.setattr(chunks, "CHUNK_BYTES", rng.choice([60, 500, 1 << 20]))
    separator, has_units = rng.choice([",", ";", "\t", "  "]), rng.random() < 0.5
    for _ in range(6):
        names = ["ts", "room", *rng.sample("abcde", rng.randint(1, 4))]
        rng.shuffle(names)
        lines += [separator.join(names), *[separator.join("[x]" for _ in names)] * has_units]
        for number in range(rng.randint(3, 25)):
            row = {name: rng.randrange(100) for name in names}
            expected.append(row | {"ts": T + len(lines), "room": rng.choice(["lab", "a", "room"])})
            lines.append(separator.join(str(expected[-1][name]) for name in names))
            lines += rng.choice([[""], ["# room, ts"], *[[]] * 9])
            if number == 2:
                lines.append("7")
                bad.append(len(lines))
    rows, rejects = read(
        write(tmp_path / "a.txt", "\n".join(lines)), tmp_path, key="room", time="ts"
    )
    assert [{name: v for name, v in row.items() if v is not None} for row in rows] == expected
    assert [each["position"] for each in rejects] == bad


def test_campbells_toa5_twice_over(tmp_path):
    head = '"TOA5","site","CR1000","1"\n"TIMESTAMP","RECORD","air","rain"\n'
    head += '"TS","RN","C","mm"\n"","","Avg","Tot"\n'
    airs = [20, 20, '"NAN"', 20, 20, 20]
    rows = [f'"2026-01-05 09:{i}0:00",{i},{air},1\n' for i, air in enumerate(airs)]
    for text in (head + "".join(rows), "".join([head, *rows[:3], head, *rows[3:]])):
        path = write(tmp_path / "logger.dat", text)
        [row], rejects = run("reduce", path, "--time", "TIMESTAMP", *DAY, "count,mean:air,sum:rain")
        assert ((row["count"], row["air_mean"], row["rain_sum"]), rejects) == ((6, 20, 6), [])
        assert [row["air"] for row in read(path, tmp_path)[0]] == [20, 20, None, 20, 20, 20]


def test_what_only_looks_like_no_data_is_kept_or_rejected(tmp_path):
    path = tmp_path / "in.csv"
    for first in ("lab,NA", "lab,", "lab,error", "#12,5"):
        rows, _ = read(
            write(path, f"room,v\n{first}\nhall,1\nroof,2\nroom,3\n"), tmp_path, key="room"
        )
        assert [row["room"] for row in rows] == [first.split(",")[0], "hall", "roof", "room"]
    rows, _ = read(write(path, "colour,name\n#ff0000,red\nblue,name\n#00ff00,Na\n"), tmp_path)
    assert [row["name"] for row in rows] == ["red", "name", "Na"]
    text = f"ts,v\n,NA\n{T},1\n#N/A,2\n{T},3\n{T},4\nsoon,5\n"
    assert sorted(each["position"] for each in read(write(path, text), tmp_path, time="ts")[1]) == [
        2,
        4,
        7,
    ]


@pytest.mark.parametrize("first", ["lab", "7", "2026-01-01"])
def test_a_row_that_is_commented_out_does_not_count(first, tmp_path):
    rows = [f"{mark}{first},{T},{v}" for v, mark in enumerate(["", "#", "", "# ", ""])]
    rows, rejects = read(write(tmp_path / "in.csv", "\n".join(["a,ts,v", *rows])), tmp_path)
    assert ([row["v"] for row in rows], rejects) == ([0, 2, 4], [])


@pytest.mark.parametrize("above", ["Report,,\n,,\n", "Details,,Values\n"])
def test_a_spreadsheets_title_is_no_header_where_no_column_is_named(above, tmp_path):
    path = write(tmp_path / "in.csv", f"{above}ts,room,v\n{T},lab,1\n")
    assert read(path, tmp_path) == ([{"ts": T, "room": "lab", "v": 1}], [])


def test_a_time_with_a_space_in_it_between_spaces(tmp_path):
    path = write(tmp_path / "in.txt", "time room v\n" + "2026-01-05 09:00 lab 2\n" * 3)
    with pytest.raises(sj.RunError, match="wrong number of fields"):
        run("reduce", path, "--key", "room", "--time", "time", *DAY, "sum:v")
    options = ["--header", "date,time,room,v", "--key", "room", "--time", "date,time"]
    assert [row["v_sum"] for row in run("reduce", path, *options, *DAY, "sum:v")[0]] == [6]


def test_a_header_that_shares_no_name_starts_a_table(tmp_path):
    text = f"ts,room,v\n{T},lab,1\nerror,lab,offline\n{T},lab,2\n{T},lab,3\n"
    path = write(tmp_path / "in.csv", text + f"Time,place,humidity\n{T},lab,50\n")
    rows, rejects = run("reduce", path, "--key", "room", "--time", "ts", *DAY, "sum:v")
    assert [row["v_sum"] for row in rows] == [6]
    assert sorted(each["position"] for each in rejects) == [3, 7]


@pytest.mark.parametrize(
    ("layout", "text", "expected"),
    [
        ("%m/%d/%Y %H:%M", "01/24/2026 24:00", "2026-01-25T00:00"),
        ("%Y %j %H%M", "2026 365 2400", "2027-01-01T00:00"),
        ("%Y%m%d%H", "2026012424", "2026-01-25T00:00"),
        ("%d.%m.%Y %T%z", "5.1.2026 24:00:00+0100", "2026-01-05T23:00"),
        ("%m/%d/%Y %H:%M", "01/05/2026 24:01", None),
        ("%m/%d/%Y %T", "01/05/2026 24:00:01", None),
        ("%Y %j %k%M", "2026 5 105", "2026-01-05T01:05"),
        ("%Y %j %-H%M", "2026 5 230", "2026-01-05T02:30"),
        ("%Y %j %H %M", "2026 5 105", None),
        ("%Y %j %H %M", "2026  5  1  5", "2026-01-05T01:05"),
        ("%Y %m %d %H", "2026 111 5", None),
        ("%d/%m/%y %H:%M", "01/05/2612:30", None),
        ("%F %H%M%S", "2026-01-05 0105", None),
        ("%F %H%M%S", "2026-01-05 10500", "2026-01-05T01:05"),
    ],
)
def test_hour_24_is_the_next_midnight_and_digits_are_never_split_wrongly(layout, text, expected):
    minutes = sj.source("log", time="t", time_format=layout).reduce("1m", n=sj.count())
    good = (
        pl.Series(["2026-01-01T00:00Z"])
        .str.to_datetime("%Y-%m-%dT%H:%M%#z")
        .dt.to_string(layout)
        .item()
    )
    starts = minutes.collect([{"t": good}, {"t": text}])["window_start"].str.head(16).to_list()
    assert starts[1:] == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("separator", "cell", "value"),
    [
        (",", '"1,023.5"', 1023.5),
        (",", '"-1,234,567"', -1234567),
        (",", "1'023.5", 1023.5),
        (";", "1.023,5", 1023.5),
        (";", "1 023,5", 1023.5),
        (";", "1\u202f023\u202f000", 1023000),
        ("\t", "1\u00a0023,5", 1023.5),
        (";", "\u22121 023,5", -1023.5),
        (",", "\u2212.5", -0.5),
        (",", '"1,02.5"', None),
        (";", "1.023.5", None),
    ],
)
def test_grouped_digits_that_are_not_ambiguous(separator, cell, value, tmp_path):
    path = write(tmp_path / "in.csv", f"ts,v\n{T},0\n{T},0\n{T},".replace(",", separator) + cell)
    [row], rejects = run("reduce", path, "--time", "ts", *DAY, "sum:v")
    assert (row["v_sum"], len(rejects)) == (value or 0, value is None)


def test_grouping_changes_no_code_and_settles_no_doubt(tmp_path):
    path = write(tmp_path / "in.csv", "ip;phone\n192.168.100.200;555 123\n")
    assert read(path, tmp_path)[0] == [{"ip": "192.168.100.200", "phone": "555 123"}]
    for cells in (["1,023.5", "1,023"], ["1.023,5", "1.023"], ["998", "1.023"]):
        write(path, "ts;v\n" + "".join(f"{T};{cell}\n" for cell in cells))
        with pytest.raises(sj.JobError, match="--decimal"):
            run("reduce", path, "--time", "ts", *DAY, "sum:v")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_missing_adds_words_and_sentinels_but_not_to_keys(suffix, tmp_path):
    rows = pl.DataFrame({"k": "n/a", "ts": T, "v": [1.0, -7999.0, 3.0], "w": ["N/A", "4", "n/a"]})
    path = tmp_path / f"in.{suffix}"
    {"csv": rows.write_csv, "jsonl": rows.write_ndjson, "parquet": rows.write_parquet}[suffix](path)
    options = ["--key", "k", "--time", "ts", "--missing=-7999,n/a", *DAY, "count,mean:v,mean:w"]
    [row], rejects = run("reduce", path, *options)
    assert [row[name] for name in ("k", "count", "v_mean", "w_mean")] == ["n/a", 3, 2, 4]
    assert not rejects


def test_missing_reaches_into_objects_and_arrays(tmp_path):
    row = {"d": {"id": -9, "v": -9, "all": [-9, 1], "-9": "a,-9,"}}
    expected = [{"d": {"id": -9, "v": None, "all": [None, 1], "-9": "a,-9,"}}]
    for given in (write(tmp_path / "in.json", json.dumps(row)), pl.DataFrame([row])):
        assert read(given, tmp_path, {"missing": [-9]}, key="d.id") == (expected, [])


def test_the_summary_points_to_missing(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    path = write(tmp_path / "in.csv", "ts,v\n" + f"{T},1\n{T},2\n{T},no data\n" * 4)
    run("reduce", path, "--time", "ts", *DAY, "mean:v")
    assert caplog.messages[-1].endswith("give --missing='no data'")


@pytest.mark.parametrize("separator", [",", ";", "   "])
def test_a_file_without_a_header(separator, tmp_path):
    path = write(tmp_path / "in.txt", f'{T},"big lab",1\n{T},hall,2\n'.replace(",", separator))
    options = ["reduce", path, "--key", "room", "--time", "ts", *DAY, "sum:v"]
    rows, _ = run(*options, "--header", "ts,room,v")
    assert {row["room"]: row["v_sum"] for row in rows} == {"big lab": 1, "hall": 2}
    with pytest.raises(sj.JobError, match="--header names 4 columns"):
        run(*options, "--header", "ts,room,v,w")


def test_any_name_can_be_given_in_quotes(tmp_path):
    name, key = '"Temp, °C (S/N: 1, ""a""=2)"', '"a=b"'
    text = f'\ufeff"Plot Title: shed"\n"#","Time, GMT",{name},{key}\n1,{T},20,x\n2,{T},22,x\n'
    path, plain = write(tmp_path / "in.csv", text), 'Temp, °C (S/N: 1, "a"=2)'
    options = [path, "--time", '"Time, GMT"', "--key", key, "--columns", f"{name}:float"]
    [row], _ = run("reduce", *options, *DAY, f"count,mean:{name},corr:{name}:#")
    assert (row[f"{plain}_mean"], row[f"{plain}_#_corr"]) == (21, pytest.approx(1))
    fusing = ["--value", name, "--window", "1d", "--order", "reduce-merge"]
    assert run("fuse", *options, *fusing)[0][0]["value"] == 21
    assert len(run("join", f"b={path}", *options, "--within", "1s", "--band", f"{name}=1")[0]) == 2


def test_an_element_of_an_array_can_be_named(tmp_path):
    meters = [[{"power": 5}, {"power": 7}], [], [{"power": 1}], None]
    rows = [{"ts": T, "meters": each, "pair": [[1, 2], [3, 4]]} for each in meters]
    pl.DataFrame(rows).write_parquet(tmp_path / "in.parquet")
    for path in (write(tmp_path / "in.json", json.dumps(rows, indent=1)), tmp_path / "in.parquet"):
        aggregates = "mean:meters.0.power,sum:meters.1.power"
        [row], _ = run("reduce", path, "--key", "pair.1.0", "--time", "ts", *DAY, aggregates)
        assert [row[n] for n in ("pair.1.0", "meters.0.power_mean", "meters.1.power_sum")] == [
            3,
            3,
            7,
        ]


def test_json_lines_that_end_in_returns(tmp_path):
    rows, rejects = read(
        write(tmp_path / "in.jsonl", '{"v":1}\r{"v":\r2}\r{"v"\r{"v":3}\r'), tmp_path
    )
    assert ([row["v"] for row in rows], [each["position"] for each in rejects]) == ([1, 2, 3], [4])


def test_a_misspelt_declaration_is_named(tmp_path):
    first, second = (
        write(tmp_path / "a.csv", "k,v\n1,2\n"),
        write(tmp_path / "b.jsonl", '{"k":1,"w":3}'),
    )
    assert len(run("join", first, second, "--key", "k", "--columns", "w:float")[0]) == 1
    for declared in ("vv:float", "a=w:float"):
        with pytest.raises(sj.JobError, match=r"--columns names '(vv|w)', which no row has"):
            run("join", first, second, "--key", "k", "--columns", declared)


def test_peek_names_the_format_that_it_seems_to_be(tmp_path):
    path = write(tmp_path / "in.json", '[{"bn": "a", "bt": 1767225600, "v": 1}]')
    assert peek(path)[-1].endswith("--format senml")
    assert 'key="n", time="t", format="senml"' in peek(path, "--format", "senml")[-2]


def test_peek_shows_the_latest_rows_and_a_command_that_runs(tmp_path):
    text = "Logger 7\nDate;Time;Sensor ID;Temp, °C\n"
    text += "".join(f"24.03.2026;08:{i:02};s\x1b{i % 2};{i},5\n" for i in range(20))
    shown = peek(write(tmp_path / "log.csv", text), "-n", 2)
    assert [line.split()[-1] for line in shown[1:3]] == ["18.5", "19.5"]
    assert "\x1b" not in "".join(shown)
    assert shown[-2].strip() == (
        'sj.source("log", key="Sensor ID", time=["Date", "Time"], time_format="%d.%m.%Y %H:%M")'
    )
    rows, _ = run(*shlex.split(shown[-1])[1:])
    assert sorted(row["Temp, °C_mean"] for row in rows) == [9.5, 10.5]
