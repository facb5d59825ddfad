"""MIMIC-IV, MEDS and OMOP, on made-up patients and on the open MIMIC-IV demo."""

import numpy as np
import pandas as pd
import pytest

from irregular_data.errors import DataError
from irregular_data.readers import read_meds, read_mimic, read_omop
from tests.irregular_data.tables import DATA, assert_same, needs_data, order, series

ORIGIN = pd.Timestamp("2150-01-01")


def at(hour):
    return ORIGIN + pd.Timedelta(hours=hour)


def hours(cohort, name, subject=None):
    origin = cohort.clock.instant(ORIGIN)
    return [(round(time - origin, 6), round(value, 6)) for time, value in series(cohort, name, subject)]


def table(columns, *rows):
    return pd.DataFrame(rows, columns=columns.split())


@pytest.fixture
def mimic(tmp_path):
    main, drip = "Main order parameter", "Continuous Med"
    tables = {
        "icu/icustays": table("subject_id stay_id intime outtime", (1, 10, at(0), at(9)), (1, 11, at(20), at(30))),
        "hosp/patients": table("subject_id gender anchor_age anchor_year", (1, "F", 60, 2148)),
        "hosp/admissions": table("subject_id deathtime", (1, None), (1, at(29))),
        "icu/chartevents": table(
            "subject_id stay_id charttime storetime itemid valuenum valueuom",
            (1, 10, at(1), at(2), 220052, 60, "mmHg"),
            (1, 10, at(1), at(2), 220181, 70, "mmHg"),
            (1, 11, at(21), at(21), 223761, 98.6, "°F"),
            (1, 11, at(21), at(21), 220339, 5, "cmH2O"),
        ),
        "hosp/labevents": table(
            "subject_id charttime storetime itemid valuenum valueuom",
            *[(1, at(hour), at(hour + 1), 50813, hour, "mmol/L") for hour in (3, 15, 22)],
        ),
        "icu/inputevents": table(
            "starttime endtime itemid amount amountuom rate rateuom ordercategorydescription "
            "ordercomponenttypedescription statusdescription",
            (at(1), at(3), 221906, 1, "mg", 0.1, "mcg/kg/min", drip, main, "Stopped"),
            (at(2), at(4), 221906, 1, "mg", 16, "mcg/min", drip, main, "Stopped"),
            (at(5), at(6), 221906, 1, "mg", 9, "mcg/kg/min", drip, main, "Rewritten"),
            (at(1), at(3), 225158, 20, "ml", 10, "mL/hour", drip, "Mixed solution", "Stopped"),
            (at(2), at(2.1), 225158, 0.5, "L", None, None, "Bolus", main, "FinishedRunning"),
            (at(4), at(6), 225828, 200, "ml", None, None, "Continuous IV", main, "FinishedRunning"),
        ).assign(subject_id=1, stay_id=10, patientweight=80),
    }
    for name, rows in tables.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        rows.to_csv(tmp_path / f"{name}.csv.gz", index=False)
    return tmp_path


def test_mimic(mimic):
    cohort = read_mimic(
        mimic,
        treatments=["norepinephrine", "fluid", "fluid_rate"],
        covariates=["temperature", "lactate", "peep"],
        items={"peep": ("icu/chartevents", [220339])},
        reported=True,
    )
    assert (cohort.subjects.tolist(), cohort.person.tolist()) == ([10, 11], [1, 1])
    assert cohort.static.to_dict("list") == {"age": [62, 62], "sex": ["F", "F"]}
    assert cohort.follow_up["reason"].tolist() == ["discharge", "death"]
    assert (hours(cohort, "map"), cohort.reported[0] - cohort.time[0]) == ([(1, 65)], 1)
    assert (hours(cohort, "temperature"), hours(cohort, "peep")) == ([(21, 37)], [(21, 5)])
    assert (hours(cohort, "lactate", 10), hours(cohort, "lactate", 11)) == ([(3, 3)], [(22, 22)])
    assert hours(cohort, "norepinephrine") == [(1, 0.1), (2, 0.3), (3, 0.2), (4, 0)]
    assert (hours(cohort, "fluid"), hours(cohort, "fluid_rate")) == ([(2, 500)], [(4, 100), (6, 0)])
    causes = ["fluids that carry a drug", "rewritten orders", "rows outside every episode"]
    assert [cohort.audit[cause] for cause in causes] == [1, 1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": {"map": "kPa"}}, "chartevents.*row 1.*'mmHg'.*convert="),
        ({"treatments": ["noradrenaline"]}, "'norepinephrine'"),
        ({"covariates": ["map_cuff"]}, "220181 is given for both"),
        ({"covariates": ["urine"]}, "has no icu/outputevents"),
        ({"treatments": ["lactate"]}, "Treatments, and nothing else"),
    ],
)
def test_mimic_errors(mimic, options, message):
    with pytest.raises(DataError, match=message):
        read_mimic(mimic, **options)


def rewrite(root, name, columns, *rows, **same):
    table(columns, *rows).assign(subject_id=1, stay_id=10, **same).to_csv(root / f"{name}.csv.gz", index=False)


def test_mimic_infusions_are_as_in_mimic_code(mimic):
    rewrite(
        mimic,
        "icu/inputevents",
        "starttime endtime itemid amount rate rateuom patientweight",
        (at(0), at(1), 221906, 300, 5, "mg/kg/min", 1),
        (at(1), at(2), "221906.0", 4.8, 0.001, "mg/kg/min", 80),
        (at(2), at(3), "221,906", 9.6, None, None, 80),
        *[(at(hour), at(hour + 1), 229630 + hour, 4.8, 1, "mcg/kg/min", 80) for hour in range(3)],
        (at(3), at(4), 221749, 96, 2, "mcg/kg/min", 80),
        amountuom="mg",
        ordercategorydescription="Continuous Med",
        ordercomponenttypedescription="Main order parameter",
        statusdescription="Stopped",
    )
    cohort = read_mimic(mimic)
    assert hours(cohort, "norepinephrine") == [(0, 5), (1, 1), (2, 2), (3, 0)]
    assert hours(cohort, "phenylephrine") == [(0, 1), (1, 1), (2, 1), (3, 2), (4, 0)]
    assert cohort.audit["infusions whose amount is not their rate times their length"] == 1


def test_mimic_measurements_are_as_in_mimic_code(mimic):
    outputs = [(1, 1, 226559, 75), (1, 2, 226560, 0), (2, 2, 226567, 40), (3, 3, 227489, 900), (3, 4, 227488, 800)]
    rows = [(at(charted), at(stored), *rest) for charted, stored, *rest in outputs]
    rewrite(mimic, "icu/outputevents", "charttime storetime itemid value", *rows, valueuom="ml")
    charted = [(225309, 120), (225310, 70), (224690, 18), (223835, 0.4), (223761, 98.6)]
    rewrite(mimic, "icu/chartevents", "itemid valuenum", *charted, charttime=at(1), storetime=at(1), valueuom=None)
    names = ["systolic", "diastolic", "respiratory_rate", "fio2", "temperature"]
    cohort = read_mimic(mimic, covariates=[*names, "urine", "lactate"])
    assert [hours(cohort, name) for name in names] == [[(1, value)] for value in (120, 70, 18, 40, 37)]
    assert hours(cohort, "urine") == [(1, 75), (2, 40), (3, 100)]
    assert (cohort.reported - cohort.time)[np.array(order(cohort)) == "lactate"].tolist() == [1, 1]
    assert hours(read_mimic(mimic, covariates=["urine"], reported=True), "urine")[-2:] == [(3, 900), (3, 100)]


def test_mimic_deaths_without_admissions(mimic):
    (mimic / "hosp/admissions.csv.gz").unlink()
    rewrite(mimic, "hosp/patients", "gender anchor_age anchor_year dod", ("F", 60, 2148, "2150-01-02"))
    assert read_mimic(mimic).follow_up["reason"].tolist() == ["discharge", "death"]


@pytest.fixture
def meds(tmp_path):
    columns = "subject_id time code numeric_value text_value stay order_id unit"
    first = table(
        columns,
        (1, None, "GENDER//F", None, None, None, None, None),
        (1, at(-50 * 8766), "MEDS_BIRTH", None, None, None, None, None),
        (1, at(0), "IN//Medical", None, None, 10, None, None),
        (1, at(1), "LAB//1//mmHg", 60, None, 10, None, None),
        (1, at(1), "INFUSION_START//5", 0.5, None, 10, 100, "mg/h"),
        (1, at(2), "INFUSION_START//5", 0.25, None, 10, 101, "mg/h"),
        (1, at(2), "INFUSION_END//5", 0.5, None, 10, 100, "mg"),
        (1, at(3), "INFUSION_START//6", None, None, 10, 101, None),
        (1, at(3.5), "INFUSION_END//6", 500, None, 10, 101, "mL"),
        (1, at(4), "INFUSION_END//5", 0.5, None, 10, 101, "mg"),
        (1, at(5), "LAB//1//mmHg", None, "<20", None, None, None),
        (1, at(6), "SURGERY", None, None, None, None, None),
        (1, at(9), "OUT//Medical", None, None, 10, None, None),
        (1, at(15), "LAB//1//mmHg", 90, None, None, None, None),
        (1, at(20), "IN//Surgical", None, None, 11, None, None),
        (1, at(21), "LAB//10//mmHg", 5, None, 11, None, None),
        (1, at(22), "MEDS_DEATH", None, None, None, None, None),
        (1, at(23), "OUT//Surgical", None, None, 11, None, None),
    )
    files = {
        "data/train/0": first,
        "data/held_out/deep/0": table(columns, (2, at(0), "LAB//1//mmHg", 75, None, 20, None, None)),
        "metadata/subject_splits": table("subject_id split", (1, "train"), (2, "held_out")),
    }
    for name, rows in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        rows.to_parquet(tmp_path / f"{name}.parquet")
    roles = {
        "outcomes": "map",
        "treatments": {"pressor": "rate", "fluid": "bolus", "SURGERY": "bolus"},
        "codes": {"map": "LAB//1", "pressor": "INFUSION_START//5", "fluid": "INFUSION_START//6", "sex": "GENDER"},
        "occurrences": "SURGERY",
    }
    return lambda **more: read_meds(tmp_path, time_unit="hour", censored="limit", **roles | more)


def test_meds_episodes(meds):
    cohort = meds(episode="stay", span=("IN", "OUT"), split="train")
    assert (cohort.subjects.tolist(), cohort.person.tolist()) == ([10, 11], [1, 1])
    assert (hours(cohort, "map"), hours(cohort, "SURGERY")) == ([(1, 60), (5, 20)], [(6, 1)])
    assert (hours(cohort, "pressor"), hours(cohort, "fluid")) == ([(1, 0.5), (2, 0.25), (4, 0)], [(3, 500)])
    assert [variable.unit for variable in cohort.variables] == ["mmHg", "mg/h", "mL", None]
    assert (cohort.static["sex"].tolist(), cohort.static["age"][0]) == (["F", "F"], pytest.approx(50))
    assert cohort.follow_up["reason"].tolist() == [None, "death"]
    assert (cohort.followed["stop"] - cohort.followed["start"]).tolist() == [9, 3]
    assert cohort.audit["rows outside every episode"] == 1


def test_meds_whole_records_and_splits(meds):
    everyone = meds()
    assert hours(everyone, "map") == [(1, 60), (5, 20), (15, 90), (0, 75)]
    assert meds(split="held_out").subjects.tolist() == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "test"}, "'held_out', 'train'"),
        ({"episode": "visit"}, "no column 'visit'"),
        ({"episode": "stay", "span": ("INN", "OUT")}, "code in span 'INN'"),
        ({"codes": {"map": "LAB//1", "pressor": "INFUSION-START//5"}}, "some have 'INFUSION_START//5'"),
        ({"order": "link"}, "no order id"),
        ({"occurrences": None}, r"dose of 'SURGERY' is unknown.*occurrences=\['SURGERY'\]"),
    ],
)
def test_meds_errors(meds, options, message):
    with pytest.raises(DataError, match=message):
        meds(**options)


@pytest.mark.parametrize("sex", ["Gender", ["Gender/F", "Gender/M"]])
def test_meds_from_meds_etl(tmp_path, sex):
    born = at(-60 * 8766)
    (tmp_path / "data").mkdir()
    table(
        "time code numeric_value start end table",
        (born, "MEDS_BIRTH", None, None, None, "person"),
        (born, "Gender/F", None, None, None, "person"),
        (born, "Race/5", None, None, None, "person"),
        (at(0), "LOINC/8480-6", 150, None, None, "measurement"),
        (at(0), "RxNorm/310798", None, None, at(24), "drug_exposure"),
        (at(5), "MIMIC_IV_ITEM/221906/Continuous Med", 0.5, at(2), at(4), "icu/inputevents"),
        (at(24), "RxNorm/310798", None, None, at(48), "drug_exposure"),
        (at(100), "MEDS_DEATH", None, None, None, "death"),
        (at(900), "CPT4/1", None, None, None, "procedure"),
    ).assign(subject_id=1).to_parquet(tmp_path / "data/0.parquet")
    cohort = read_meds(
        tmp_path,
        outcomes="systolic",
        treatments={"thiazide": "rate", "pressor": "rate"},
        codes={"systolic": "LOINC/8480-6", "thiazide": "RxNorm/310798", "pressor": "MIMIC_IV_ITEM/221906", "sex": sex},
        occurrences="thiazide",
        unit=None,
        time_unit="hour",
    )
    assert cohort.static.to_dict("list") == {"age": [pytest.approx(60)], "sex": ["F"]}
    assert (hours(cohort, "thiazide"), hours(cohort, "pressor")) == ([(0, 1), (72, 0)], [(2, 0.5), (4, 0)])
    assert cohort.follow_up.iloc[0].tolist() == [at(0), at(100), "death"]


def test_omop(tmp_path):
    person, day = -(2**62) - 1, ORIGIN.date()
    tables = {
        "measurement": table(
            "measurement_concept_id measurement_datetime value_as_number operator_concept_id unit_source_value visit",
            (30, None, 60, None, "mmHg", 7),
            (30, at(5), 20, 4171756, "mmHg", 7),
            (30, at(6), 70, None, "mmHg", None),
            (0, at(7), 1, None, None, 7),
        ).assign(person_id=person, measurement_date=day),
        "drug_exposure": table(
            "drug_concept_id drug_exposure_start_datetime drug_exposure_end_datetime quantity",
            (40, None, None, 48),
            (40, at(2), at(4), 10),
            (50, at(3), None, 2),
            (51, at(8), None, 1),
            (60, at(1), at(2), None),
        ).assign(person_id=person, visit=7, drug_exposure_start_date=day, drug_exposure_end_date=day),
        "person": table("person_id gender_concept_id year_of_birth", (person, 8532, 2100), (5, 8507, 2090)),
    }
    options = {
        "outcomes": "map",
        "treatments": {"drip": "rate", "tablet": "bolus", "patch": "rate"},
        "concepts": {"map": 30, "drip": [40], "tablet": {50: 5, 51: 20}, "patch": 60},
        "occurrences": "patch",
        "time_unit": "hour",
    }
    cohort = read_omop(tables, censored="half", **options)
    assert cohort.subjects.tolist() == [person]
    assert cohort.static.to_dict("list") == {"sex": ["F"], "year_of_birth": [2100]}
    assert hours(cohort, "map") == [(0, 60), (5, 10), (6, 70)]
    assert hours(cohort, "drip") == [(0, 2), (2, 7), (4, 2), (24, 0)]
    assert (hours(cohort, "tablet"), hours(cohort, "patch")) == ([(3, 10), (8, 20)], [(1, 1), (2, 0)])
    for name, rows in tables.items():
        rows.rename(columns=str.upper).to_csv(tmp_path / f"{name.upper()}.csv", index=False)
    assert_same(read_omop(tmp_path, censored="half", **options), cohort)
    visit = read_omop(tables, episode="visit", censored="omit", **options)
    assert (visit.subjects.tolist(), visit.person.tolist(), hours(visit, "map")) == ([7], [person], [(0, 60)])
    marked = read_omop(tables, **options)
    assert (marked.censored * marked.value).sum() == -20
    with pytest.raises(DataError, match="no drug_exposure table"):
        read_omop({"measurement": tables["measurement"]}, **options)


@needs_data
def test_both_editions_of_the_mimic_demo_agree():
    raw = read_mimic(DATA / "mimic_iv_demo", treatments=["norepinephrine"], covariates=[])
    meds = read_meds(
        DATA / "mimic_iv_demo_meds",
        outcomes=["map"],
        treatments={"norepinephrine": "rate"},
        codes={"map": ["LAB//220052", "LAB//220181", "LAB//225312"], "norepinephrine": "INFUSION_START//221906"},
        episode="icustay_id",
        span=("ICU_ADMISSION", "ICU_DISCHARGE"),
        time_unit="hour",
    )
    assert (len(raw), raw.variables) == (140, meds.variables)
    for name in ("subjects", "person", "offsets", "time", "variable"):
        np.testing.assert_array_equal(getattr(raw, name), getattr(meds, name))
    np.testing.assert_allclose(raw.value, meds.value, rtol=1e-6)  # MEDS holds float32.

    rows = pd.read_csv(DATA / "mimic_iv_demo/icu/inputevents.csv.gz", parse_dates=["starttime", "endtime"])
    rows = rows[rows.itemid == 221906]
    charted = (rows.rate * (rows.endtime - rows.starttime) / pd.Timedelta(hours=1)).groupby(rows.stay_id).sum()
    for stay, exposure in charted.items():
        time, level = np.array(series(meds, "norepinephrine", stay)).T
        assert (np.diff(time) @ level[:-1], level[-1]) == (pytest.approx(exposure, rel=1e-6), 0)
