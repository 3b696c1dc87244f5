"""python -m benchmarks.d2l_training: d2l's training functions at a half and a quarter of plain Gluon's peak."""

from tabulate import tabulate

from tests.support import d2l_programs
from tests.support.isolation import isolated
from tests.support.memcap import MIB
from tests.support.nets import error


def row_of(name):
    want, plain_peak, _ = isolated(d2l_programs.run, name)
    limits = plain_peak // 2, plain_peak // 4
    runs = [isolated(d2l_programs.run, name, limit) for limit in limits]
    peaks = (f"{peak / MIB:.1f} of {limit / MIB:.1f}" for (_, peak, _), limit in zip(runs, limits))
    return name, f"{plain_peak / MIB:.0f}", *peaks, f"{max(error(got, want) for got, _, _ in runs):.0e}"


if __name__ == "__main__":
    headers = "Program", "Plain peak, MiB", "At a half", "At a quarter", "Error"
    print(tabulate(map(row_of, d2l_programs.PROGRAMS), headers, "github", disable_numparse=True))
