"""`autofit run`. Importing MXNet is slow, so scripts do it only where the test needs a real training process."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from mxnet import autograd
from mxnet.gluon import nn

from ..support import nets

RUN = [sys.executable, "-m", "autofit", "run"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture
def script(tmp_path):
    def write(*parts):
        path = tmp_path / "my scripts" / "train.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text("import json, os, signal, sys, time\n" + "".join(map(textwrap.dedent, parts)))
        return str(path)

    return write


def run(*arguments, env=None, **options):
    return subprocess.run([*RUN, *arguments], env={**os.environ, **(env or {})}, timeout=120, **PIPES, **options)


@contextlib.contextmanager
def running(path):
    """Gives the launcher and the script's process, once the script has printed its id."""
    with subprocess.Popen([*RUN, path], start_new_session=True, **PIPES) as launcher:
        try:
            yield launcher, psutil.Process(int(launcher.stdout.readline()))
        finally:
            launcher.kill()


def ends(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(500):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.01)
        return False
    return True


class TestPassingThrough:
    def test_the_script_sees_what_python_would_show_it(self, script, tmp_path):
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "sitecustomize.py").write_text("OWN = True")
        path = script("""
            import __main__, sitecustomize
            heavy = [name for name in ("mxnet", "numpy") if name in sys.modules]
            print(sys.argv, sys.path, __name__, __file__, __main__.__file__, sitecustomize.OWN, heavy, input())
            sys.exit(7)
        """)
        arguments = [path, "--memory-limit", "a b", "--", "-h", ""]
        env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", ".")])}
        ours = run("--memory-limit", "1GiB", *arguments, input="typed\n", env=env)
        plain = subprocess.run([sys.executable, *arguments], input="typed\n", env={**os.environ, **env}, **PIPES)
        assert "True [] typed" in plain.stdout
        assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")

    def test_a_module_runs_as_under_python(self, tmp_path):
        (tmp_path / "package").mkdir()
        (tmp_path / "package" / "train.py").write_text("import sys; print(sys.argv, sys.path, __spec__.name); exit(7)")
        arguments, env = ["-m", "package.train", "-m", "--micro-batch", "x"], {**os.environ, **IN_THE_REPOSITORY}
        ours = run("--micro-batch", "2", *arguments, cwd=tmp_path, env=env)
        plain = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=env, **PIPES)
        assert "package.train" in plain.stdout
        assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")

    def test_a_traceback_is_pythons_own(self, script):
        path = script("1 / 0")
        ours, plain = run(path), subprocess.run([sys.executable, path], **PIPES)
        assert (ours.returncode, ours.stderr) == (1, plain.stderr)

    @pytest.mark.parametrize("send", [os.kill, os.killpg])
    @pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
    def test_a_signal_arrives_once(self, script, send, name):
        path = script(f"""
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.{name}])
            print(os.getpid(), flush=True)
            count = bool(signal.sigtimedwait([signal.{name}], 20))
            sys.exit(40 + count + bool(signal.sigtimedwait([signal.{name}], 0.2)))
        """)
        with running(path) as (launcher, _):
            send(launcher.pid, getattr(signal, name))
            assert launcher.wait() == 41

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
    def test_both_die_of_a_signal_to_the_launcher(self, script, number):
        with running(script("print(os.getpid(), flush=True); time.sleep(30)")) as (launcher, child):
            launcher.send_signal(number)
            assert launcher.wait() == -number
            assert ends(child)

    def test_a_script_without_a_trainer_is_reported(self, script):
        done = run(script("pass"))
        assert done.returncode == 0 and "made no gluon.Trainer" in done.stderr

    @pytest.mark.parametrize(
        "arguments, complaint",
        [
            ([], "Name the script"),
            (["-m"], "Name the script"),
            (["python", __file__], "without `python`"),
            (["--memory-limit", "lots", __file__], "Cannot read 'lots'"),
            (["--micro-batch", "0", __file__], "1 or more"),
            (["--batchnorm", "yes", __file__], "per_micro_batch"),
        ],
    )
    def test_bad_arguments(self, arguments, complaint):
        done = run(*arguments)
        assert done.returncode and complaint in done.stderr and len(done.stderr.splitlines()) == 1


# Tells the launcher what a training process would, and prints the size that it may try.
TRYING = """
    from autofit.history import notes
    size = notes.ceiling("net") or 64
    print(size, flush=True)
    notes.note("trainer")
    with notes.risking("net", size):
        pass
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)\n"


class TestRestarts:
    @pytest.mark.parametrize(
        "flags, ending, sizes, status, told",
        [
            ([], f"if size > 16: {KILL}", [64, 32, 16], 0, "restart 2 of at most 5"),
            (["--max-restarts", "2"], KILL, [64, 32, 16], -9, "Giving up after 2"),
            (["--max-restarts", "0"], KILL, [64], -9, "Giving up"),
            ([], f"notes.note('update'); {KILL}", [64], -9, "--restart-after-update"),
            (["--restart-after-update"], f"notes.note('update')\nif size > 32: {KILL}", [64, 32], 0, "smaller plan"),
            ([], "if size > 32: notes.note('allocation failed'); os.abort()", [64, 32], 0, "allocation had failed"),
            ([], "with notes.risking('net', size): size <= 32 or os.abort()", [64, 32], 0, "not run before"),
            ([], "if size > 32: notes.note('allocation failed'); os._exit(255)", [64, 32], 0, "crashed"),
            ([], "os.abort()", [64], -signal.SIGABRT, ""),
            ([], "notes.note('allocation failed'); sys.exit(3)", [64], 3, ""),
        ],
    )
    def test_which_deaths_bring_a_restart(self, script, tmp_path, flags, ending, sizes, status, told):
        no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        done = run(*flags, script(no_core, TRYING, ending))
        assert (list(map(int, done.stdout.split())), done.returncode) == (sizes, status)
        assert told in done.stderr if told else done.stderr == ""

    def test_a_death_before_any_batch_gets_one_more_try(self, script):
        done = run(script("print('started', flush=True)\n", KILL))
        assert done.stdout.split() == ["started"] * 2 and "No smaller plan can help" in done.stderr

    def test_one_worker_of_several_stays_down(self, script):
        done = run(script(TRYING, KILL), env={"DMLC_ROLE": "worker"})
        assert done.stdout.split() == ["64"] and "without the others" in done.stderr

    def test_a_kill_that_follows_a_request_to_stop_is_final(self, script):
        path = script(f"""
            signal.signal(signal.SIGTERM, lambda *_: {KILL.strip()})
            print(os.getpid(), flush=True)
            time.sleep(30)
        """)
        with running(path) as (launcher, _):
            launcher.terminate()
            assert launcher.communicate() == ("", "") and launcher.returncode == -signal.SIGKILL

    def test_input_is_read_again_and_orphans_are_gone(self, script, tmp_path):
        (tmp_path / "input").write_text("data")
        ending = f"""
            print(sys.stdin.read(), flush=True)
            if size == 64:
                if not os.fork():
                    time.sleep(20)
                    print("orphan", flush=True)
                {KILL}
        """
        with open(tmp_path / "input") as file:
            assert run(script(TRYING, ending), stdin=file).stdout.split() == ["64", "data", "32", "data"]


NET = """
    import numpy as np
    import mxnet as mx
    from mxnet import autograd, gluon
    from tests.launching.test_run import net_and_batch
    from tests.support import nets, ran

    net, x = net_and_batch()

    def rows(seen):
        return max((shapes[0][0] for name, shapes in seen if name == "FullyConnected"), default=len(x))
"""
# Trains for a step, and prints the most rows that went through the net at once, and the gradient.
TRAINING = """
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-4})
    with ran.shapes() as seen:
        with autograd.record():
            loss = net(x) ** 2
        loss.backward()
    print(json.dumps([rows(seen), net[0].weight.grad().asnumpy().tolist()]), flush=True)
    trainer.step(64)
"""
IN_THE_REPOSITORY = {"PYTHONPATH": str(Path(__file__).parents[2])}


def net_and_batch():
    def build():
        return nets.stack(*(nn.Dense(64, "tanh", flatten=False) for _ in range(4)), nn.Dense(1))

    return nets.ready(build), nets.numbers(64, 512, 4)


def rows_and_error(output):
    rows, got = json.loads(output)
    net, x = net_and_batch()
    with autograd.record():
        loss = net(x) ** 2
    loss.backward()
    return rows, nets.error(got, net[0].weight.grad().asnumpy())


class TestRealTraining:
    def test_restarts_shrink_without_a_cache(self, script):
        dying = f"""
            import autofit
            from autofit.execution.executor import Executor
            from autofit.stepping.eager import Eager
            forward = Executor._forward

            def dying(executor, step, *rest):
                if any(node.op.name == "FullyConnected" and node.inputs[0].shape[0] > 16 for node in step.nodes):
                    raise autofit.OutOfMemoryError("the device stays unusable")
                return forward(executor, step, *rest)

            Executor._forward = dying
            Eager._run = lambda *_: {KILL}
        """
        env = {"AUTOFIT_CACHE": "0", **IN_THE_REPOSITORY}
        done = run("--recompute", "never", script(NET, dying, TRAINING), env=env)
        assert done.returncode == 0, done.stderr
        rows, error = rows_and_error(done.stdout)
        assert 8 <= rows <= 16 and error < 1e-4
        assert all(death in done.stderr for death in ("was killed", "ran out of memory"))

    def test_a_limit_splits_the_batch_and_a_worker_that_runs_out_later_ends_the_script(self, script):
        workers = """
            import queue, threading
            import autofit
            def run_out():
                raise autofit.OutOfMemoryError("no memory")
            threading.Thread(target=queue.Queue().get).start()
            threading.Thread(target=run_out).start()
            queue.Queue().get()
        """
        done = run("--memory-limit", "30MiB", script(NET, TRAINING, workers), env=IN_THE_REPOSITORY)
        rows, error = rows_and_error(done.stdout)
        assert rows < 64 and error < 1e-4
        assert "fitting HybridSequential" in done.stderr and "budget 30 MiB" in done.stderr
        assert done.returncode == 1 and "not started again" in done.stderr

    def test_a_script_that_only_predicts_is_fitted_and_ends_with_a_summary(self, script):
        predicting = """
            with ran.shapes() as seen:
                print(json.dumps([net(x).asnumpy().tolist(), rows(seen)]))
        """
        done = run("--memory-limit", "12MiB", script(NET, predicting), env=IN_THE_REPOSITORY)
        (got, rows), (net, x) = json.loads(done.stdout), net_and_batch()
        assert rows < 64 and nets.error(got, net(x).asnumpy()) < 1e-5
        peak, plan, verdict = (line for line in done.stderr.splitlines() if line.startswith("autofit run: "))
        assert re.fullmatch(r"autofit run: expected peak [\d.]+ MiB, against a limit of 12 MiB\.", peak)
        assert "HybridSequential" in plan and f"batch 64, micro-batch {rows}" in plan
        assert "is exact" in verdict

    def test_the_summary_tells_a_measured_peak_and_an_inexact_result(self, script):
        path = script("""
            import autofit
            from tests.support import nets
            net = nets.ready(lambda: nets.conv(live=True))
            with autofit.Trainer(net, "sgd", micro_batch=2, batchnorm="per_micro_batch", measure_peaks=True) as trainer:
                nets.backward(net, nets.numbers(4, 3, 8, 8), nets.labels(10, 4))
                trainer.step(4)
        """)
        peak, plan, verdict = run(path, env=IN_THE_REPOSITORY).stderr.splitlines()[-3:]
        assert "measured peak" in peak and "a budget of" in peak and "micro-batch 2" in plan and "not exact" in verdict

    def test_a_script_on_the_module_api_is_told_at_once(self, script):
        path = script("""
            import mxnet as mx
            for _ in range(2):
                mx.mod.Module(mx.sym.relu(mx.sym.var("data")), label_names=()).bind([("data", (2, 3))])
                print("bound", file=sys.stderr)
        """)
        told, *rest = (line for line in run(path).stderr.splitlines() if "Subgraph backend" not in line)
        assert "Module API, which is not fitted" in told and rest == ["bound"] * 2

    def test_its_symbol_in_a_symbol_block_is_fitted_as_that_message_says(self, script):
        path = script("""
            import mxnet as mx
            data = mx.sym.var("data")
            scores = mx.sym.FullyConnected(mx.sym.tanh(mx.sym.FullyConnected(data, num_hidden=2048)), num_hidden=3)
            net = mx.gluon.SymbolBlock(scores, data)
            net.initialize()
            trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
            with mx.autograd.record():
                loss = net(mx.nd.ones((2048, 4))) ** 2
            loss.backward()
            trainer.step(2048)
        """)
        ended = run("--memory-limit", "24MiB", path)
        assert ended.returncode == 0 and re.search(r"SymbolBlock.*\d parts", ended.stderr), ended.stderr
