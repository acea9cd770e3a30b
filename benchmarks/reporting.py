"""The report of a run of 100,000 trajectories, beside that of the small run it is made from.

python benchmarks/reporting.py RUN

The run's stored trajectories and their steps are repeated under new example ids.
"""

import argparse
import math
import shutil
import tempfile
from pathlib import Path

import duckdb
from playwright.sync_api import sync_playwright
from ratios import record, seconds

import avatar_engine as ae
from avatar_engine.optimizer.run_folder import RunFolder

SIZE = 100_000


def enlarge(store, run_id):
    with duckdb.connect(store) as db:
        own = "WHERE run_id = $run"
        [(count,)] = db.execute(
            f"SELECT count(*) FROM _trajectories {own}", {"run": run_id}
        ).fetchall()
        given = {"run": run_id, "copies": math.ceil(SIZE / count)}
        moved = "trajectory_id + n * 1000000000 AS trajectory_id"
        renamed = f"{moved}, example_id || '/' || n AS example_id"
        for table, changes in (("_trajectories", renamed), ("_steps", moved)):
            copies = f"FROM {table} t, range(1, $copies) r(n) {own}"
            db.execute(f"INSERT INTO {table} SELECT t.* REPLACE ({changes}) {copies}", given)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    about, costs = RunFolder(run := parser.parse_args().run).record(), []
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        store, page = shutil.copy(about.store, folder), Path(folder, "report.html")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        ae.write_report(run, page, store=store)  # imports are left out
        for large in (False, True):
            if large:
                enlarge(store, about.id)
            count = sum(row["trajectories"] for row in ae.open_store(store).query("cost", [run]))
            written, tab = seconds(ae.write_report, run, page, store=store), browser.new_page()
            opened, filtered = seconds(tab.goto, page.as_uri()), seconds(tab.fill, "#words", "e")
            print(
                f"{count:,} trajectories: {page.stat().st_size / 1e6:.1f} MB, written in "
                f"{written:.2f} s, opened in {opened:.2f} s, filtered in {filtered:.2f} s"
            )
            costs.append(written + opened)
    record("Writing and opening a large run's report", costs[1], "s", "the small run's", costs[0])
