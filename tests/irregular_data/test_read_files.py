"""Files as people save them give the same cohort as a clean one, or an error that names the option."""

import datetime
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from irregular_data.errors import DataError
from irregular_data.parsing import sources
from irregular_data.readers import read_visits
from tests.irregular_data.tables import assert_same, frame, read, series

CLEAN = """subject,time,variable,value
1,,site,Zürich
1,2026-03-04 08:00,map,61.5
1,2026-03-14 09:15,fluid,1250.5
2,2026-03-25 13:00,map,72
"""


@pytest.fixture
def saved(tmp_path):
    def save(content, name="events.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read(tmp_path / name, **options)

    return save


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CLEAN.replace(",", ";").replace("1250.5", "1.250,5").replace("61.5", "61,5"), id="semicolons"),
        pytest.param(CLEAN.replace(",", "\t"), id="tabs"),
        pytest.param("\ufeff" + CLEAN.replace("\n", "\r\n"), id="windows"),
        pytest.param(CLEAN.replace("subject,time", " Subject ,TIME").replace(",map", ", Map "), id="names"),
        pytest.param(CLEAN.replace("\n2,", "\n\n,,,\n2,") + ",,,\nExported by ward 3,,,\n", id="empty rows"),
        pytest.param("Pressures, March\n\n" + CLEAN, id="title"),
        pytest.param(CLEAN.replace("1250.5", '"1,250.5"'), id="thousands"),
        pytest.param(CLEAN.replace("1,,", "1,NA,"), id="NA"),
        pytest.param(CLEAN.replace("ü", "u\u0308"), id="decomposed accent"),
        pytest.param(CLEAN.replace("\n2,", "\n\uff12,").replace("61.5", "\uff16\uff11\uff0e\uff15"), id="full width"),
    ],
)
def test_dialects(saved, text):
    assert_same(saved(text), saved(CLEAN))


def test_containers(saved, tmp_path):
    clean, table = saved(CLEAN), pd.read_csv(io.StringIO(CLEAN), parse_dates=["time"])
    assert_same(saved(gzip.compress(CLEAN.encode()), "events.csv.gz"), clean)
    assert_same(saved(CLEAN.encode("latin-1"), encoding="latin-1"), clean)
    assert_same(saved(CLEAN.encode("utf-16"), encoding="utf-16"), clean)
    assert_same(saved(table.to_parquet(), "events.parquet"), clean)
    assert_same(read(table.astype({"variable": "category"}).set_index(["subject", "time"])), clean)
    table.to_excel(tmp_path / "events.xlsx", index=False, startrow=2, startcol=1, sheet_name="March")
    assert_same(read(tmp_path / "events.xlsx", sheet="March"), clean)


@pytest.mark.parametrize(
    "pattern",
    ["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%y %H:%M", "%Y/%m/%d %H:%M", "%d %b %Y %H:%M", "%B %d, %Y %H:%M"],
)
def test_date_spellings(pattern):
    times = pd.to_datetime(["2026-03-04 08:00", "2026-03-25 13:05"])
    assert_same(*(read([(1, time, "map", 1) for time in spelt]) for spelt in (times.strftime(pattern), times)))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("03/04/2026", {"dayfirst": True}, "2026-04-03"),
        ("03/04/2026", {"dayfirst": False}, "2026-03-04"),
        (20260304, {"time_format": "%Y%m%d"}, "2026-03-04"),
        ("04MAR2026:08:00", {"time_format": "%d%b%Y:%H:%M"}, "2026-03-04 08:00"),
    ],
)
def test_options_settle_dates(text, options, expected):
    cohort = read([(1, text, "map", 1)], **options)
    assert cohort.time.tolist() == [cohort.clock.instant(expected)]


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        (["03/04/2026"], {}, "'03/04/2026'.*dayfirst=True"),
        (["13/04/2026", "04/13/2026"], {}, "dayfirst=True"),
        (["13/04/2026"], {"dayfirst": False}, "cannot be read"),
        (["2026-02-30"], {}, "cannot be read"),
        (["March 2026"], {}, "cannot be read"),
        (["2026-03-04 08:00 EST"], {}, "cannot be read"),
        (["2026-03-04", "2026-03-05", "7"], {}, "row 3.*'7'.*a date, or none"),
        (["2026-03-04 08:00", "2026-03-04 09:00Z"], {}, "a UTC offset, or none"),
    ],
)
def test_unclear_times_are_refused(times, options, message):
    with pytest.raises(DataError, match=message):
        read([(1, time, "map", 1) for time in times], **options)


def test_offsets_across_a_clock_change():
    times = ["2026-03-29T01:30:00+01:00", "2026-03-29T03:30:00+02:00"]
    cohort = read([(1, time, "map", 1) for time in times])
    assert np.diff(cohort.time).tolist() == [1]
    local = pd.to_datetime(times, utc=True).tz_convert("Europe/Berlin")
    assert_same(read([(1, time, "map", 1) for time in local]), cohort)


@pytest.mark.parametrize("times", [["00:30", "47:15"], pd.to_timedelta(["30min", "47h15min"])])
def test_elapsed_times(times):
    assert read([(1, time, "map", 1) for time in times]).time.tolist() == [0.5, 47.25]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["9007199254740993", "-9007199254740992"], [-9007199254740992, 9007199254740993]),
        (["1.0000E+00", "1.2000E+01", "1e+05"], [1, 12, 100000]),
        (["007", "7"], ["007", "7"]),
        (["10.0", "9.0"], [9, 10]),
        (["NA", "EU"], ["EU", "NA"]),
        (["9999999999999999999"], ["9999999999999999999"]),
    ],
)
def test_ids(saved, ids, expected):
    assert saved(frame([(one, 0, "map", 1) for one in ids]).to_csv(index=False)).subjects.tolist() == expected


def test_a_comma_is_read_by_the_evidence_or_the_option(saved):
    text = "subject;time;variable;value\n1;{};fluid;1,250\n"
    with pytest.raises(DataError, match=r"'1,250' is 1250 .* and 1\.25 .*decimal="):
        saved(text.format(0))
    assert saved(text.format(0), decimal=".").value.tolist() == [1250]
    assert saved(text.format(0), decimal=",").value.tolist() == [1.25]
    assert saved(text.format("0,5")).value.tolist() == [1.25]
    assert saved(text.format("0.5")).value.tolist() == [1250]


def test_later_batches_keep_their_row_numbers_and_the_evidence(saved, monkeypatch):
    monkeypatch.setattr(sources, "BATCH_ROWS", 2)
    text = "subject;time;variable;value\n1;0;map;0,5\n1;1;map;2\n1;2;map;3\n1;3;map;1.250\n"
    assert saved(text).value.tolist() == [0.5, 2, 3, 1250]
    with pytest.raises(DataError, match="row 5 "):
        saved(text + "1;4;fluid;-1\n")


LONG = CLEAN + "".join(f"{number},2026-03-25 13:00,map,{number * 7919 % 997}\n" for number in range(3, 3000))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN.replace("61.5", "61,5"), "events.csv", "row 2: it has more cells than the header"),
        (CLEAN.replace("value", "value,Value ", 1).replace("value,", "VALUE,"), "events.csv", "2 columns called"),
        (CLEAN.replace("\n2,", "\n1.2E+17,"), "events.csv", "lost digits"),
        (CLEAN.replace("\n2,", "\n1.2346E+05,"), "events.csv", "lost digits"),
        (CLEAN + "Total,,fluid,1250.5\n", "events.csv", "row 5.*'Total' is a summary"),
        (CLEAN.replace("Zürich", "#REF!"), "events.csv", "row 1.*#REF!"),
        (CLEAN.replace("\n2,", "\n#REF!,"), "events.csv", "row 4.*#REF!"),
        (CLEAN.replace("Zürich", '"Zürich'), "events.csv", "stray"),
        (CLEAN, "events.dta", "ends in .csv"),
        (CLEAN.replace("\n2,", "\nNA,"), "events.csv", "subject is empty"),
        (CLEAN.encode("latin-1"), "events.csv", "encoding=.*cp1252"),
        (CLEAN.splitlines()[0], "events.csv", "no row with a value"),
        ("", "events.csv", "is empty"),
        (gzip.compress(LONG.encode())[:-2000], "events.csv.gz", "is whole"),
        (frame([(1, 0, "map", 1)]).to_parquet()[:-20], "events.parquet", "is whole"),
        (CLEAN, "events.xlsx", "is whole"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_damaged_files_are_refused(saved, content, name, message):
    with pytest.raises(DataError, match=message):
        saved(content, name)


def test_a_name_is_no_pattern(saved):
    clean = saved(CLEAN)
    saved(CLEAN.replace("72", "99"), "ward1.csv")
    assert_same(saved(CLEAN, "ward[1].csv"), clean)


@pytest.mark.parametrize(("source", "message"), [("absent.csv", "no file"), ([], "empty"), ({}, "Cannot read a dict")])
def test_what_is_no_source(source, message):
    with pytest.raises(DataError, match=message):
        read(source)


def test_late_quotes_and_hash_signs_are_data(saved):
    rows = "".join(f"{number},0,map,1\n" for number in range(30_000))
    cohort = saved("# Export 7\nsubject,time,variable,value\n#1,0,map,2\n" + rows + '"A,1",0,map,3\n')
    assert (len(cohort), cohort.subjects[0], cohort.subjects[-1]) == (30_002, "#1", "A,1")


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "utf-32", "utf-8-sig"])
def test_any_codec(saved, encoding):
    text = CLEAN.replace("Zürich", "St Mary\N{RIGHT SINGLE QUOTATION MARK}s")
    assert_same(saved(gzip.compress(text.encode(encoding)), "events.csv.gz", encoding=encoding), saved(text))
    with pytest.raises(DataError, match="'ansii' is not one of Python's codecs"):
        saved(text, encoding="ansii")


def test_a_point_in_a_file_of_semicolons_needs_evidence(saved):
    text = "subject;time;variable;value\n1;{};fluid;1.000\n"
    with pytest.raises(DataError, match=r"'1.000' is 1 .* and 1000 .*decimal="):
        saved(text.format(1))
    assert [saved(text.format(1), decimal=mark).value[0] for mark in ".,"] == [1, 1000]
    assert [saved(text.format(time)).value[0] for time in ("0.5", "0,5")] == [1, 1000]


def test_stray_quotes_swallow_no_rows(saved):
    text = "subject,time,variable,value,notes\n1,0,map,60,{}\n1,1,fluid,5,\n1,2,map,70,{}\n"
    with pytest.raises(DataError, match=r"several rows, starting 'fell.*stray"):
        saved(text.format('"fell', 'cut of 2"'))
    assert saved(text.format('cut of 2"', '"Low, so\ngave fluid, called, waited, left, slept"')).value.tolist() == [
        60,
        5,
        70,
    ]


def test_byte_strings():
    rows = [(b"A1", 0, b"map  ", 60), (b"A1", 0, b"site", "Zürich".encode("latin-1"))]
    with pytest.raises(DataError, match="encoding="):
        read(rows)
    assert_same(read(rows, encoding="latin-1"), read([("A1", 0, "map", 60), ("A1", 0, "site", "Zürich")]))


HEADER = ("subject", "time", "variable", "value")


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = openpyxl.Workbook(write_only=True)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return save


@pytest.mark.parametrize("dose", ["#REF!", "#DIV/0!", "=250*2"])
def test_a_workbooks_broken_cells(workbook, dose):
    with pytest.raises(DataError, match=r"row 2 \(subject 1\): 'fluid' is #.*formula"):
        read(workbook(data=[HEADER, (1, 0, "map", 60), (1, 1, "fluid", dose)]))
    assert len(read(workbook(data=[(*HEADER, "notes"), (1, 0, "map", 60, dose)]))) == 1


def test_a_workbooks_other_sheets(workbook):
    one, two = (1, 0, "map", 60), (1, 1, "fluid", 5)
    for more in ([two], [HEADER, two]):
        with pytest.raises(DataError, match=r"sheet=\['a', 'b'\]"):
            read(path := workbook(a=[HEADER, one], b=more))
    assert_same(read(path, sheet=["a", "b"]), read([one, two]))
    assert_same(read(path, sheet=0), read([one]))
    assert_same(
        read(
            workbook(
                cover=[("March",)], a=[HEADER, one], spans=[("subject", "stop"), (1, 4)], codes=[("variable", "value")]
            )
        ),
        read([one]),
    )


def test_a_workbooks_dates_are_not_midnights(workbook):
    rows = [(1, datetime.date(2026, 3, 4), "map", 60), (1, datetime.datetime(2026, 3, 4), "fluid", 1)]
    cohort = read(workbook(a=[HEADER, *rows, (1, datetime.datetime(2026, 3, 4, 8), "fluid", 2)]))
    assert cohort.value.tolist() == [1, 2, 60]


@pytest.mark.parametrize(("suffix", "form"), [("dta", "dta"), ("sav", "sav"), ("xpt", "xport")])
def test_statistical_files(tmp_path, suffix, form):
    table = frame(
        [(1, pd.Timestamp("2026-03-04 08:00"), "map", 61.5), (2, pd.Timestamp("2026-03-14 09:15"), "fluid", 0)]
    )
    getattr(pyreadstat, f"write_{form}")(table, tmp_path / f"events.{suffix}")
    assert_same(read(tmp_path / f"events.{suffix}"), read(table))


def test_value_labels_special_missings_and_long_durations(tmp_path):
    table = pd.DataFrame({"subject": 1, "time": [0.0, 47 * 3600], "ill": [0, 1], "arm": [1, 2], "lab": [3.5, 99]})
    labels = {"ill": {0: "no", 1: "yes"}, "arm": {1: "placebo", 2: "drug"}}
    about = {"variable_value_labels": labels, "missing_ranges": {"lab": [99]}, "variable_format": {"time": "TIME8"}}
    pyreadstat.write_sav(table, tmp_path / "visits.sav", **about)
    cohort = read_visits(tmp_path / "visits.sav", outcomes="ill", treatments={"arm": "choice"}, time_unit="hour")
    assert (series(cohort, "ill"), series(cohort, "lab")) == ([(0, 0), (47, 1)], [(0, 3.5)])
    assert cohort.variables[-1].categories == ("drug", "placebo")
