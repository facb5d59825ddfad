import pandas as pd
import pytest

from irregular_data.errors import DataError
from irregular_data.readers import read_nonmem
from tests.irregular_data.tables import DATA, assert_same, needs_data, order, series


@pytest.fixture
def nonmem(tmp_path):
    def read(text, **options):
        (tmp_path / "study.dat").write_text(text.replace(" | ", "\n") + "\n", encoding="utf-8")
        return read_nonmem(tmp_path / "study.dat", **options)

    return read


PLAIN = "ID TIME AMT DV WT | 1 0 25 0 1.5 | 1 2 0 17.5 1.5"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("# Study 1, final | #ID,TIME,AMT,DV,WT | 1,0.,25,.,1.5 | # a, b, c, d, e, f, g |  | 1,2:00,.,17.5,", {}),
        ("\ufeffid;time;amt;dv;wt\r\n1;0;25;0;1,5\r\n1;2;0;17,5;1,5", {}),
        ("C,ID,TIME,AMT,DV,WT | .,1,0,25,0,1.5 | C,1,1,0,99,1.5 | .,1,2,0,17.5,1.5", {}),
        ("ID\tTIME\tAMT\tDV\tWT | 1\t0\t25\t\t1.5 | TABLE NO. 2 | 1\t2\t\t17.5\t1.5", {"ignore": "@"}),
        ("   1 0  25 x 0 1.5 |    1 2  0 x 17.5 1.5", {"columns": ["ID", "TIME", "AMT", "DROP", "DV", "WT"]}),
        ("ID TIME AMT DV WT EVID | 1 0 25 0 1.5 101 | 1 2 0 17.5 1.5 0", {}),
    ],
)
def test_spellings(nonmem, text, options):
    plain = nonmem(PLAIN)
    assert (series(plain, "dose"), series(plain, "dv")) == ([(0, 25)], [(2, 17.5)])
    assert plain.static.to_dict("list") == {"wt": [1.5]}
    assert_same(nonmem(text, **options), plain)


def test_a_frame(nonmem):
    table = pd.DataFrame({"ID": 1, "TIME": [0, 2], "AMT": [25, None], "DV": [None, 17.5], "WT": 1.5})
    assert_same(read_nonmem(table), nonmem(PLAIN))


def test_rows_keep_their_order_and_further_doses_follow_a_trough(nonmem):
    cohort = nonmem("ID TIME AMT DV ADDL II | 1 0 5 . 3 0.1 | 1 0 . 1 . . | 1 0.3 . 2 . .")
    assert order(cohort) == ["dose", "dv", "dose", "dose", "dv", "dose"]
    assert cohort.time.tolist() == [0, 0, 0.1, 0.2, 0.3, 0.3]


def test_infusions_overlap_and_keep_apart_from_boluses(nonmem):
    text = "ID TIME AMT RATE DUR DV | 1 0 20 10 . . | 1 1 10 -2 2 ."
    assert series(nonmem(text), "dose") == [(0, 10), (1, 15), (2, 5), (3, 0)]
    mixed = nonmem(text + " | 1 4 7 0 . .")
    assert [(one.name, one.kind) for one in mixed.variables[1:]] == [("dose", "bolus"), ("infusion", "rate")]
    assert nonmem(text, treatments={"dose": "bolus", "infusion": "rate"}).variables == mixed.variables


def test_what_counts_as_an_observation(nonmem):
    rows = "1 0 5 3 0 1 0 | 1 1 0 9 1 0 0 | 1 2 0 0 0 0 0 | 1 3 0 8 0 2 0 | 1 4 0 0.2 0 0 1 | 1 5 5 0 0 1 0"
    cohort = nonmem("ID TIME AMT DV MDV EVID CENS | " + rows, censored="half")
    assert series(cohort, "dv") == [(0, 3), (2, 0), (4, 0.1)]
    assert cohort.audit["DV values on rows that are no observation"] == 2


def test_endpoints_compartments_and_covariates(nonmem):
    text = "ID TIME AMT DV DVID CMT WT | 1 0 5 . cp 1 70 | 1 1 . 3 cp 2 70 | 1 1 . 9 pca 3 70 | 1 2 4 . cp 2 68"
    cohort = nonmem(text, outcomes=["dv_pca"])
    assert [variable.name for variable in cohort.variables] == ["dv_pca", "dv_cp", "wt", "dose_1", "dose_2"]
    assert series(cohort, "wt") == [(0, 70), (2, 68)]
    with pytest.raises(DataError, match=r"\['dv_cp', 'dv_pca'\]"):
        nonmem(text, outcomes=["dv"])


def test_resets_and_occasions_open_episodes_of_one_person(nonmem):
    rows = "1 0 5 . 4 1 | 1 9 . 2 0 1 | 1 0 5 . 1 2 | 1 24 5 . 1 3 | 1 30 5 . 4 3 | 2 0 5 . 1 1"
    cohort = nonmem("ID TIME AMT DV EVID OCC | " + rows)
    assert cohort.subjects.tolist() == ["1/1", "1/2", "1/3", "2/1"]
    assert (cohort.person.tolist(), cohort.counts.tolist()) == ([1, 1, 1, 2], [2, 2, 1, 1])


def test_a_steady_state_replaces_the_doses_before_it(nonmem):
    cohort = nonmem("ID TIME AMT DV SS II | 1 0 9 . 0 0 | 1 100 5 . 1 12", steady_state=2)
    assert series(cohort, "dose", "1/2") == [(76, 5), (88, 5), (100, 5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID TIME AMT DV SS II | 7 0 5 . 1 12", r"row 1 \(subject 7\): SS is 1.*steady_state="),
        ("ID TIME AMT DV RATE | 7 0 5 . -1", "RATE is -1"),
        ("ID TIME AMT DV ADDL | 7 0 5 . 2", "Give II"),
        ("ID TIME AMT DV ADDL II | 7 0 5 . -3 1", "ADDL is -3"),
        ("ID TIME AMT DV ADDL II | 7 0 5 . 1e30 1", "over 10,000,000 doses"),
        ("ID TIME AMT DV EVID | 7 0 5 . 10101", "EVID is 10101"),
        ("ID TIME AMT DV EVID | 7 0 5 . 0", "AMT is 5, but EVID is 0"),
        ("ID TIME AMT DV | 7 0 -5 .", "negative"),
        ("ID TIME AMT DV | 7 3 5 . | 7 1 . 2", "row 2.*TIME falls to 1"),
        ("ID TIME AMT DV | 7 0 5 . | Checked by the lab on Monday", "row 2.*ignore="),
        ("ID TIME AMT DV | 7 0 . BLQ", "'BLQ'.*missing="),
        ("ID DATE TIME AMT DV | 7 1 8:00 5 .", "the column DATE"),
        ("7 0 5 .", "columns="),
    ],
)
def test_bad_records_are_named(nonmem, text, message):
    with pytest.raises(DataError, match=message):
        nonmem(text)


@needs_data
def test_published_data_sets():
    text = read_nonmem(DATA / "pk_phenobarbital/pheno.dta")
    table = read_nonmem(DATA / "pk_phenobarbital/pheno_sd.csv")
    for name, count in {"dose": 589, "dv": 155}.items():
        assert series(text, name) == series(table, name)
        assert len(series(text, name)) == count
    assert order(read_nonmem(DATA / "pk_theophylline/theo_sd.csv"))[:2] == ["dose", "dv"]
    assert read_nonmem(DATA / "pk_warfarin/warfarin.csv").names("outcome") == ["dv_cp", "dv_pca"]


def test_a_file_may_lack_doses_or_observations(nonmem):
    assert order(nonmem("ID TIME DV | 1 0 3")) == ["dv"]
    assert order(nonmem("ID TIME AMT DV | 1 0 5 .")) == ["dose"]
