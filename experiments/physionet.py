"""Read set A of the PhysioNet/CinC Challenge 2012: the first 48 hours of about 4,000 ICU stays, with no drug records.

python experiments/physionet.py PATH/TO/set-a.tar.gz
"""

import argparse
import io
import tarfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

import cdeite
from irregular_data.errors import require_known

STATIC = ["Age", "Gender", "Height", "ICUType"]
LABELS = {
    "Gender": {0: "female", 1: "male"},
    "ICUType": {1: "coronary", 2: "cardiac surgery", 3: "medical", 4: "surgical"},
}
PRESSURES = ["MAP", "NIMAP", "SysABP", "NISysABP", "DiasABP", "NIDiasABP"]
# Six series that nearly every stay has, and that keep a semi-synthetic stay under 300 events.
FEW = ["HR", "Temp", "GCS", "NIMAP", "Urine", "Glucose"]


def read(
    path: str | Path, stays: int | None = None, variables: Sequence[str] | None = None, pool: bool = False
) -> cdeite.Cohort:
    """The first `stays` by id, with these series (by default all), of which the first (or "MAP") is the outcome.

    With `pool`, a cuff pressure counts as an arterial one: "NIMAP" as "MAP", and so on. -1 and a pressure of 0 are
    missing values. Other artefacts stay, and the reader merges rows that repeat a time.
    """
    rows = _rows(path, stays)
    rows = rows[(rows["value"] != -1) & ~(rows["variable"].isin(PRESSURES) & (rows["value"] == 0))]
    if pool:
        rows = rows.assign(variable=rows["variable"].replace({name: name.removeprefix("NI") for name in PRESSURES}))
    series = sorted(set(rows["variable"].unique()) - {*STATIC, "RecordID"})
    for name in variables or ():
        require_known("series", name, series)
    # Some copies give a stay several ages.
    static = rows[rows["variable"].isin(STATIC)].groupby(["subject", "variable"], as_index=False)["value"].median()
    labels = [
        LABELS.get(name, {}).get(value, value) for name, value in zip(static["variable"], static["value"], strict=True)
    ]
    return cdeite.read_events(
        [
            rows[rows["variable"].isin(variables or series)],
            static.assign(time=float("nan"), value=list(map(str, labels))),
        ],
        outcomes=[variables[0] if variables else "MAP"],
        time_unit="hour",
        follow_up=pd.DataFrame({"subject": static["subject"].unique(), "start": 0.0, "stop": 48.0}),
    )


def _rows(path: str | Path, stays: int | None) -> pd.DataFrame:
    with tarfile.open(path) as archive:
        files = {Path(one.name).stem: archive.extractfile(one).read() for one in archive if one.isfile()}
    # Parsing the files as one is much quicker. Without its header, and split at the colon, a row is four fields.
    ids = sorted(filter(str.isdigit, files))[:stays]
    text = b"\n".join(files[stay].partition(b"\n")[2] for stay in ids).replace(b":", b",")
    rows = pd.read_csv(io.BytesIO(text), names=["hour", "minute", "variable", "value"])
    subject = rows["value"].where(rows["variable"] == "RecordID").ffill().astype(int)
    return rows[["variable", "value"]].assign(subject=subject, time=rows["hour"] + rows["minute"] / 60)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    print(read(parser.parse_args().path))
