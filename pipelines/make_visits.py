"""Writes made-up visits to a shop, one file a day, for the tutorial in docs/tutorial.md.

    python pipelines/make_visits.py 2026-01-29 2026-01-30

Each day goes to visits/DATE.csv. The same 500 users come back every day, and each has habits of
their own, so the clients differ as real ones do. A date always gives the same file.
"""

import argparse
import csv
import datetime
from pathlib import Path

import numpy as np

USERS, VISITS_A_DAY = 500, 6000
DEVICES = np.array(["phone", "tablet", "laptop"])


def visits_on(day: datetime.date) -> dict[str, np.ndarray]:
    habits = np.random.default_rng(0)
    age = habits.integers(18, 80, USERS)
    device = habits.choice(DEVICES, USERS)
    keenness = habits.normal(0, 0.5, USERS)

    random = np.random.default_rng(day.toordinal())
    user = random.integers(0, USERS, VISITS_A_DAY)
    minutes = random.gamma(3, 2, VISITS_A_DAY).round(1)
    pages = 1 + random.poisson(4, VISITS_A_DAY)
    log_odds = 0.8 * minutes + 0.6 * pages + 1.5 * (device[user] == "laptop") + keenness[user] - 8.5
    bought = random.logistic(size=VISITS_A_DAY) < log_odds
    return {
        "user": np.char.add("u", user.astype(str)),
        "age": age[user],
        "device": device[user],
        "minutes": minutes,
        "pages": pages,
        "bought": np.where(bought, "yes", "no"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Write made-up visits to visits/DATE.csv.")
    parser.add_argument("days", nargs="+", type=datetime.date.fromisoformat, metavar="DATE")
    Path("visits").mkdir(exist_ok=True)
    for day in parser.parse_args().days:
        columns = visits_on(day)
        with open(f"visits/{day}.csv", "w", newline="") as file:
            csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


if __name__ == "__main__":
    main()
