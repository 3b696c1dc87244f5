"""The scoreboard's arithmetic and verdicts, on results written by hand."""

from benchmarks.scoreboard import table


def result(run, size="real", **found):
    usual = {"failure": "", "peak_mib": 100, "updates": 4, "saved": 1, "refusals": 0, "restarts": 0, "plans": []}
    return {("ssd", size, run): {"run": run, **usual, **found}}


def rows(results):
    lines = table.tables(results).splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def test_a_steady_step_is_never_the_first_and_covers_every_trainer():
    assert table.steady_seconds({"steps": [[0.5, 3, 2], [9, 1], [7]]}) == 3


def test_a_slowdown_is_over_the_plain_run_that_has_a_pool():
    results = {
        **result("plain", steps=[[9, 9]]),
        **result("pace", steps=[[5, 2]]),
        **result("0.5", steps=[[20, 3]]),
        **result("0.25", steps=[[20, 8]], refusals=1),
        **result("0.125", failure="autofit.errors.OutOfMemoryError: too little is left"),
    }
    found = rows(results)
    assert ["ssd", "100", "2,000", "1.5", "4.0; **an allocation failed**", "**OutOfMemoryError**"] in found
    counts = [row[1:] for row in found if row[0] == "real"]
    assert counts == [["0.5", "1", "1", "1"], ["0.25", "1", "1", "0"], ["0.125", "1", "0", "0"]]


def test_a_small_run_is_held_to_its_floor_and_its_limit():
    results = {
        **result("plain", "small"),
        **result("floor", "small", distances={"gradient": 1e-3}),
        **result("0.5", "small", distances={"gradient": 2e-3}, limit_mib=100),
        **result("0.25", "small", distances={"gradient": 4e-3}, limit_mib=100),
        **result("0.125", "small", distances={"gradient": 0}, limit_mib=99),
    }
    assert [row[-1] for row in rows(results) if row[0] == "small"] == ["1", "0", "0"]
