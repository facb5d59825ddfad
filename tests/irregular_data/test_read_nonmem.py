import pandas as pd
import pytest

from irregular_data.decision import Decision
from irregular_data.errors import DataError
from irregular_data.readers import read_nonmem
from irregular_data.scaling import Scaling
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
        ('"ID" "TIME" "AMT" "DV" "WT" | "1" 0 25 0 1.5 | "1" 2 0 17.5 1.5', {}),
        ("# ID and TIME are as in the protocol | ID,TIME,AMT,DV,WT | 1 0 25 0 1.5 | 1 2 0 17.5 1.5", {}),
        ("ID TIME AMT DV WT | # ID, TIME in h, AMT in mg, DV, no EVID | 1 0 25 0 1.5 | 1 2 0 17.5 1.5", {}),
        ("ID TIME DOSE CONC WT | 1 0 25 . 1.5 | 1 2 . 17.5 1.5", {}),
        ("ID TIME DOSE DV WT EVID | 1 0 25 . 1.5 1 | 1 2 25 17.5 1.5 0", {}),
        ("ID TIME AMOUNT Y WT | 1 2 . 17.5 1.5 | 1 0 25 . 1.5", {}),
        ("ID TIME AMT=DOSE CP=DV WT | 1 0 25 . 1.5 | 1 2 . 17.5 1.5", {}),
        ("ID TIME AMT DV WT DOSE TAD LNDV | 1 0 25 . 1.5 25 0 . | 1 2 . 17.5 1.5 25 2 2.86", {}),
        ("ID TIME AMT DV WT MDV | 1 0 25 . 1.5 1 | 1 1 . 99 1.5 100 | 1 2 . 17.5 1.5 0", {}),
        ("ID,TIME,AMT,DV,WT,IGNORED LINE | 1,0,25,.,1.5,0 | 1,1,9,.,1.5,1 | 1,2,.,17.5,1.5,0", {}),
        (
            "1 0 25 0 1.5 3 9 | # ID and TIME checked | 1 2 0 17.5 1.5 3 9",
            {"columns": "ID TIME DOSE=AMT CONC=DV WT X=DROP"},
        ),
        ("Who,Hour,Mg,Level,Kg | 1,0,25,.,1.5 | 1,2,.,17.5,1.5", {"columns": ["ID", "TIME", "AMT", "DV", "WT"]}),
        ("ID,TIME,Mg,CP,WT | 1,0,25,.,1.5 | 1,2,.,17.5,1.5", {"columns": {"mg": "AMT", "CP": "DV"}}),
        (
            "TABLE NO.  1 |  ID TIME AMT DV WT CL ETA1 DV PRED RES WRES |  1.0000E+00 0 25 0 1.5 3 .1 0 9 0 0 | "
            "TABLE NO.  1 |  ID TIME AMT DV WT CL ETA1 DV PRED RES WRES |  1.0000E+00 2 0 17.5 1.5 3 .1 17.5 9 8 1",
            {},
        ),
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
    for text in ("ID TIME DV CENS | 1 0 9 -1 | 1 1 2 1", "ID TIME DV BLQ LLOQ CENS | 1 0 9 0 2 -1 | 1 1 0 1 2 0"):
        assert nonmem(text).to_frame()["value"].tolist() == [">9.0", "<2.0"]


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
        ("ID TIME AMT DV EVID | 7 0 . . 1", "EVID is 1, but there is no AMT"),
        ("ID TIME AMT DV BLQ | 7 0 . 1 2", "BLQ is 2"),
        ("ID TIME AMT DV WT wt | 7 0 5 . 1 2", "several columns called 'wt'"),
        ('ID,TIME,NOTE,AMT,DV | 7,0,"a,5,. | 7,1,b",5,.', "row 1: the quotes"),
        ("ID TIME AMT DV | 7 0 5 . | Total . 5 .", "row 2"),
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


def test_a_frame_is_labelled_and_marked_as_a_file_is(nonmem):
    rows = [(None, 1, 0, 25, None, 1.5), ("C", 1, "late", 25, 99, 1.5), (None, 1, 2, None, 17.5, 1.5)]
    assert_same(read_nonmem(pd.DataFrame(rows), columns="C ID TIME AMT CONC=DV WT"), nonmem(PLAIN))
    with pytest.raises(DataError, match="for a header"):
        read_nonmem(pd.DataFrame(rows[1:], columns=rows[0]), columns="C ID TIME AMT DV WT")
    cohort = read_nonmem(pd.DataFrame(rows, columns=["FLAG", "ID", "TIME", "AMT", "DV", "WT"]))
    assert_same(cohort, nonmem(PLAIN))
    assert cohort.audit == {"rows marked as comments": 1}


def test_only_a_first_row_can_be_static(nonmem):
    text = "ID,TIME,AMT,DV,CRCL | 1,0,100,.,{0} | 1,1,.,4,{0} | 1,48,.,3,22"
    for cohort in nonmem(text.format(".")), nonmem(text.format(-99), missing=[-99]):
        assert (list(cohort.static), series(cohort, "crcl")) == ([], [(48, 22)])
    assert nonmem(text.format("."), static=["crcl"]).static["crcl"].isna().all()
    assert nonmem(text.format(80), static=["crcl"]).static["crcl"].tolist() == [80]


def test_other_columns_keep_clear_of_the_readers_names(nonmem):
    text = "ID TIME AMT RATE DV DOSE INFUSION | 1 0 5 0 . 5 0 | 1 1 6 3 . 6 1 | 1 2 . . 3 6 1"
    cohort = nonmem(text)
    assert (series(cohort, "dose"), series(cohort, "infusion")) == ([(0, 5)], [(1, 3), (3, 0)])
    assert cohort.names("covariate") == ["infusion_column"]
    assert series(nonmem(text, covariates=["dose_column"]), "dose_column") == [(0, 5), (1, 6)]


@pytest.mark.parametrize(
    ("label", "dates"),
    [
        ("DATE=DROP", ["12/31/99", "1-2-00"]),
        ("DAT1=DROP", ["31.01.2026", "02.02.2026"]),
        ("DAT2", ["26-02-28", "26-03-02"]),
        ("DAT3", ["2024/28/02", "2024/01/03"]),
        ("DATE", ["10-12", "10-14"]),
        ("DATE", ["2026-10-12", "2026-10-14"]),
        ("DATE=DROP", [-1, 1]),
    ],
)
def test_dates_count_even_when_dropped(nonmem, label, dates):
    text = "1 {} 8:00 5 . 0 | 1 {} 10:30 . 3 9".format(*dates)
    cohort = nonmem(text, columns=["ID", label, "TIME", "AMT", "CONC=DV", "IPRED=DROP"])
    assert (order(cohort), cohort.time.tolist(), list(cohort.static)) == (["dose", "dv"], [0, 50.5], [])


def test_a_compartment_is_the_same_when_it_is_turned_off(nonmem):
    cohort = nonmem("ID TIME AMT DV CMT DVID | 1 0 5 . 1 . | 1 1 . 2 2 . | 1 2 . 3 3.00 . | 1 3 . 4 -3 .")
    assert (cohort.names("outcome"), series(cohort, "dv_3")) == (["dv_2", "dv_3"], [(2, 3), (3, 4)])


def test_monolix(nonmem):
    rows = "1 0 10 2 1 . . | 2 0 4 . 2 . . | 1 3 . . . 90 2 | 1 3 . . . 6 1 | 1 1 4 . 2 5 1"
    cohort = nonmem("ID TIME AMT TINF ADM DV YTYPE | " + rows)
    assert cohort.subjects.tolist() == [1, 2]
    assert (series(cohort, "dv_1"), series(cohort, "dv_2")) == ([(1, 5), (3, 6)], [(3, 90)])
    assert (series(cohort, "infusion_1"), series(cohort, "dose_2")) == ([(0, 5), (2, 0)], [(1, 4), (0, 4)])


def test_values_below_the_limit(nonmem):
    text = "ID TIME DV BLQ LLOQ | 1 1 3 0 . | 1 2 0 1 0.2 | 1 3 . 1 0.4 | 1 4 0.6 1 ."
    cohort = nonmem(text, censored="half")
    assert (order(cohort), series(cohort, "dv")) == (["dv"] * 4, [(1, 3), (2, 0.1), (3, 0.2), (4, 0.3)])


def test_a_reset_cancels_further_doses_and_a_steady_state_spares_earlier_history(nonmem):
    cohort = nonmem("ID TIME AMT DV ADDL II EVID | 1 0 5 . 3 12:00 1 | 1 24 7 . 0 0 4")
    assert (series(cohort, "dose", "1/1"), cohort.audit["ADDL doses that a reset cancels"]) == ([(0, 5), (12, 5)], 2)
    text = "ID TIME AMT DV SS II | 1 0 . 2 0 0 | 1 10 5 . {} 12"
    assert nonmem(text.format(1), steady_state=2).counts.tolist() == [1, 3]
    with pytest.raises(DataError, match="SS is 2"):
        nonmem(text.format(2), steady_state=2)


@pytest.mark.parametrize(
    ("text", "message", "way_out", "events"),
    [
        ("ID TIME MG DV | 1 0 5 . | 1 1 . 2", "no column AMT.*'MG'", {"columns": {"MG": "AMT"}}, ["dose", "dv"]),
        ("ID TIME DV IPRED | 1 0 0 0", "a model's results", {"treatments": {}}, ["dv"]),
        ("ID TIME DOSEGRP DV | 1 1 5 2", "treatments={}", {"treatments": {}}, ["dv"]),
        ("ID TIME DOSE DV | 1 0 5 . | 1 1 5 2", "DOSE is 5", {"columns": {"DOSE": "AMT"}}, ["dose", "dose"]),
        ("ID TIME DV BQL | 1 1 2 0 | 1 2 0 1", "limit is unknown", {"censored": "omit"}, ["dv"]),
        ("ID TIME AMT DV SS | 1 0 5 . 99", "SS is 99", {"columns": {"SS": "DROP"}}, ["dose"]),
        ("ID DATE TIME DV | 1 13/1/26 8 2", "no date in the order m-d-y", {"columns": {"DATE": "DAT1"}}, ["dv"]),
        ("ID DATE TIME DV | 1 1 0 2 | 1 3 48 2", "count twice", {"columns": {"DATE": "DROP"}}, ["dv", "dv"]),
        ("ID TIME AMT DV | 1 0 5 . | 2 0 5 . | 1 1 . 2", "elsewhere", {"dialect": "monolix"}, ["dose", "dv", "dose"]),
        ("ID TIME AMT DV | 1 0 5 . | 2 0 5 . | 1 1 . 2", "elsewhere", {"dialect": "nonmem"}, ["dose", "dv", "dose"]),
    ],
)
def test_refusals_have_a_way_out(nonmem, text, message, way_out, events):
    with pytest.raises(DataError, match=message):
        nonmem(text)
    assert order(nonmem(text, **way_out)) == events


def test_the_rules_for_plain_tables_hold(nonmem):
    with pytest.raises(DataError, match="decimal="):
        nonmem("ID;TIME;AMT;DV | 1;0;1.000;.")
    assert nonmem("ID TIME DV SEX | 1 0 1 f | 1 1 2 F").static["sex"].notna().all()
    assert list(nonmem(PLAIN, ignore_columns=["wt"]).static) == []
    assert order(nonmem("ID,TIME,AMT,DV | 1,2026-01-05,.,3 | 1,2026-01-05 08:00,5,.")) == ["dose", "dv"]


@pytest.mark.parametrize("trained_on", [0, 1])
@pytest.mark.parametrize("steady", [0, 1])
def test_a_model_sees_one_history_whether_or_not_a_column_changes_later(nonmem, trained_on, steady):
    rows = "{0} 0 5 . {1} 12 7 m 9 70 | {0} 1 . 2 0 0 8 m 9 70 | {0} 48 . 3 0 0 8 {2}"
    cohorts = [
        nonmem(
            " | ".join(["ID TIME AMT DV SS II B SEX A WT", *(rows.format(id_, steady, late) for id_ in range(6))]),
            steady_state=2,
        )
        for late in ("m 9 70", "f 4 60")
    ]
    scaling = Scaling.of(cohorts[trained_on])
    one, other = (Decision.of(scaling.align(cohort), 2).history for cohort in cohorts)
    assert (order(one), one.time.tolist(), one.value.tolist()) == (
        order(other),
        other.time.tolist(),
        other.value.tolist(),
    )
    assert scaling.encode_static(one).tolist() == scaling.encode_static(other).tolist()
    assert ("wt" in order(one), "wt" in one.static) == (bool(trained_on), not trained_on)
