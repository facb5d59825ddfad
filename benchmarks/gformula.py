"""Error and time of cohort risks from cdeite, pygformula and lmtp, on the simulated tables of period_tables.py.

python benchmarks/gformula.py FOLDER [--python PYTHON] [--rscript RSCRIPT] [--tools NAME ...] [--bootstraps 200]

PYTHON has pygformula 1.1.6. RSCRIPT has lmtp, earth, ranger and jsonlite. Each answer is kept in FOLDER and reused.
Tools run one at a time on one thread, and their seconds run from reading the table to the last answer, without imports.
`difference` is the risk under always less that under never, and `coverage` and `width` are of its 95% interval.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import pandas as pd
from period_tables import PLANS, SCENARIOS, THRESHOLD, simulate, true_risks

HERE = Path(__file__).parent
ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA", "R_RANGER")}
FOLDS, INNER_FOLDS = 5, 3  # lmtp's defaults, 10 and 10, fit each learner over five times as often.
LEARNERS = {"glm": "glm", "flexible": "glm,earth,forest"}
PYGFORMULA = [f"pygformula-{setting}" for setting in ("main", "splines", "interactions")]
LMTP = [f"lmtp-{estimator}-{learners}" for estimator in ("tmle", "sdr") for learners in LEARNERS]


def command(tool: str, table: Path, answer: Path, options: argparse.Namespace) -> list:
    match tool.split("-"):
        case ["pygformula", setting]:
            return [options.python, HERE / "run_pygformula.py", table, answer, setting, options.bootstraps]
        case ["lmtp", estimator, learners]:
            inner = 2 if learners == "glm" else INNER_FOLDS  # A lone learner needs no weighing.
            settings = [estimator, LEARNERS[learners], FOLDS, inner, THRESHOLD]
            return [options.rscript, HERE / "run_lmtp.R", table, answer, *settings]
    return [sys.executable, HERE / "run_cdeite.py", table, answer]


def answer_file(scenario: str, seed: int, tool: str, options: argparse.Namespace) -> Path:
    bootstraps = f"-{options.bootstraps}" if tool in PYGFORMULA else ""
    return options.folder / f"{scenario}_{options.size}_{seed}_{tool}{bootstraps}.json"


def run(options: argparse.Namespace) -> None:
    """Replicate by replicate, so that a run cut short still compares the tools on the same tables."""
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch) / "table.csv"
        for seed, scenario, tool in product(range(options.replicates), options.scenarios, options.tools):
            answer = answer_file(scenario, seed, tool, options)
            if answer.exists() and tool not in options.again:
                continue
            answer.unlink(missing_ok=True)
            simulate(scenario, options.size, seed).to_csv(table, index=False)
            words = [str(word) for word in command(tool, table, answer, options)]
            done = subprocess.run(words, env=os.environ | ONE_THREAD, capture_output=True, text=True)
            print(answer.stem, f"failed:\n{done.stderr[-2000:]}" if done.returncode else answer.read_text(), flush=True)


def summary(scenario: str, options: argparse.Namespace) -> pd.DataFrame:
    """Each tool's scores on the replicates that all have answered, leaving out tools that have answered none."""
    files = {
        (tool, seed): answer_file(scenario, seed, tool, options)
        for tool, seed in product(options.tools, range(options.replicates))
    }
    found = {key: json.loads(file.read_text()) for key, file in files.items() if file.exists()}
    if not found:
        return pd.DataFrame()
    truth = pd.Series({plan: true_risks(scenario, plan)[-1] for plan in PLANS})
    truth["difference"] = truth["always"] - truth["never"]
    answers = pd.DataFrame(found).T.reindex(columns=[*truth.index, "lower", "upper", "wall", "cpu"])
    tools = answers.index.unique(0)
    answers = answers.groupby(level=1).filter(lambda replicate: len(replicate) == len(tools))

    def scores(rows: pd.DataFrame) -> pd.Series:
        error, width = rows[truth.index] - truth, rows.upper - rows.lower
        covered = ((rows.lower <= truth["difference"]) & (truth["difference"] <= rows.upper)).where(width.notna())
        squares = (error**2).mean(skipna=False)
        parts = {
            "answered": pd.Series({"": len(rows)}),
            "RMSE": pd.concat([pd.Series({"risks": squares[list(PLANS)].mean(skipna=False)}), squares]) ** 0.5,
            "bias": error.mean(skipna=False),
            "interval": pd.Series({"coverage": covered.astype(float).mean(), "width": width.mean()}),
            "seconds": rows[["wall", "cpu"]].median(),
        }
        return pd.concat(parts)

    table = pd.DataFrame({tool: scores(rows) for tool, rows in answers.groupby(level=0, sort=False)})
    return table.rename_axis(columns="truth: " + ", ".join(f"{name} {risk:.3f}" for name, risk in truth.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tools = ["cdeite", *PYGFORMULA, *LMTP]
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="python")
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--tools", nargs="+", choices=tools, default=[tool for tool in tools if "sdr" not in tool])
    parser.add_argument("--again", nargs="+", choices=tools, default=[], help="replace these tools' kept answers")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=["thresholds", "interactions"])
    parser.add_argument("--size", type=int, default=2000, help="persons in a table")
    parser.add_argument("--replicates", type=int, default=13)
    parser.add_argument("--bootstraps", type=int, default=0, help="pygformula has an interval only with these")
    parser.add_argument("--summary", action="store_true", help="only score the kept answers")
    options = parser.parse_args()
    if not options.summary:
        run(options)
    for scenario in options.scenarios:
        scores = summary(scenario, options)
        print(f"\n{scenario}, {scores.columns.name or 'no answers'}")
        print(scores.rename_axis(columns=None).to_string(float_format="{:.4f}".format))


if __name__ == "__main__":
    main()
