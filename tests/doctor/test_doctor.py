"""`autofit doctor` on installations that are broken on purpose, each put ahead of the real one."""

import contextlib
import io
import os
import subprocess
import sys
from unittest import mock

import mxnet as mx
import pynvml
import pytest

from autofit.cli import main
from autofit.doctor import facts
from autofit.doctor.diagnosis import diagnose
from autofit.doctor.facts import Facts, Mxnet
from autofit.sizes import GIB
from tests.support import simgpu
from tests.support.card import on_card, others_hold


@pytest.fixture
def site(tmp_path, monkeypatch):
    (tmp_path / "mxnet").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def install(site, code, **packages):
    (site / "mxnet" / "__init__.py").write_text(code)
    for name, version in packages.items():
        (site / f"{name}-{version}.dist-info").mkdir()
        (site / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def complaint(capsys):
    assert main(["doctor"]) == 1
    return capsys.readouterr().out


def test_a_sound_installation(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert mx.__version__ in out and "budget" in out and "No problems" in out


@pytest.mark.parametrize(
    ("code", "packages", "expected"),
    [
        ("import ctypes; ctypes.string_at(0)", {}, "crashed with SIGSEGV"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGILL)", {}, "instructions that this CPU lacks"),
        ("import os; os._exit(3)", {}, "status 3"),
        ("raise AttributeError('no bool\\nadvice')", {"numpy": "1.26.4"}, 'pip install "numpy<1.24"'),
        ("raise OSError", {"mxnet": "1.9.1", "mxnet_cu112": "1.9.1"}, "pip uninstall mxnet mxnet-cu112"),
        ("raise OSError", {"mxnet": "1.6.0"}, "wrong gradients"),
    ],
)
def test_a_broken_installation(site, capsys, code, packages, expected):
    install(site, code, **packages)
    assert expected in complaint(capsys)


def test_an_import_that_hangs(site):
    install(site, "import time; time.sleep(60)")
    assert "did not finish" in facts.try_mxnet(seconds=0.5).failure


def test_all_missing_libraries_are_named_at_once(site, capsys):
    def link(output, *options):
        subprocess.run(["cc", "-shared", "-o", output, *options, "-xc", os.devnull], check=True)

    needed = [site / name for name in ("libcudnn.so.800", "libnccl.so.200", "libcuda.so.100", "libodd.so.1")]
    for path in needed:
        link(path, f"-Wl,-soname,{path.name}")
    link(site / "mxnet" / "libmxnet.so", "-Wl,--no-as-needed", *needed)
    install(site, "import ctypes; ctypes.CDLL(__path__[0] + '/libmxnet.so')")
    out = complaint(capsys)
    assert all(cure in out for cure in ("nvidia-cudnn-cu11<9", "nvidia-nccl-cu11", "--gpus all", "needs libodd.so.1"))


def doctor_on_a_busy_card(site, capability):
    sys.path[:] = [site, *(folder for folder in sys.path if folder != str(simgpu.SITE))]
    mx.context.gpu_memory_info(0)  # takes the context
    others_hold(GIB)
    with mock.patch.object(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda handle: capability):
        return doctor()


def doctor():
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return main(["doctor"]), out.getvalue()


def test_the_gpu_wheel_passes_every_probe():
    _, out = on_card(doctor)
    assert "CUDA, CUDNN" in out and "Simulated GPU" in out
    assert out.count("Problem:") == 1 and "installed over each other" in out  # the CPU wheel is on the path too


def test_a_build_that_fails_a_probe(capsys, monkeypatch):
    monkeypatch.setattr(facts, "_TRIAL", "import platform; platform.machine = lambda: 'aarch64'" + facts._TRIAL)
    out = complaint(capsys)
    assert "goes without" in out and "restarting the engine" in out and "share memory" not in out


def test_a_build_with_cython(capsys, monkeypatch):
    pretence = "import mxnet; mxnet.nd._internal.NDArrayBase.__module__ = 'mxnet._cy3.ndarray'"
    monkeypatch.setattr(facts, "_TRIAL", pretence + facts._TRIAL)
    assert "MXNET_ENABLE_CYTHON=0" in complaint(capsys)
    done = subprocess.run([sys.executable, "-c", f"{pretence}; from autofit import Trainer"], capture_output=True)
    assert b"UsageError" in done.stderr and b"MXNET_ENABLE_CYTHON=0" in done.stderr


@pytest.mark.parametrize(
    ("wheel", "capability", "has_code"),
    [("cu112", (3, 7), False), ("cu112", (8, 9), True), ("cu112", (9, 0), False), ("cu102", (8, 0), False)],
)
def test_cards_their_holders_and_their_code(site, wheel, capability, has_code):
    install(site, "raise OSError", **{f"mxnet_{wheel}": "1.9.1"})
    env = {"SIMGPU_CONTEXT_MIB": 3072}
    status, out = on_card(doctor_on_a_busy_card, str(site), capability, mib=20 * 1024, env=env)
    assert status == 1
    assert "holds 3 GiB" in out and "budget 15 GiB" in out
    assert ("has no code for GPU 0" not in out) == has_code


@pytest.mark.parametrize(
    ("mxnet", "expected"),
    [
        (Mxnet(failure="ModuleNotFoundError: No module named 'mxnet'"), "not installed"),
        (Mxnet("2.0.0b1"), "does not support"),
        (Mxnet("1.9.1", ("CUDA",), gpus=0), "sees no GPU"),
    ],
)
def test_diagnosis(mxnet, expected):
    (problem,) = diagnose(Facts("3.11.0", "1.23.5", mxnet))
    assert expected in problem.cause


@pytest.mark.parametrize(
    ("args", "status", "expected"),
    [
        ("--help", 0, "doctor"),
        ("--version", 0, "autofit 0."),
        ("estimate --help", 0, "--shape"),
        ("doctor", 1, "SIGABRT"),
    ],
)
def test_commands_that_must_not_import_mxnet(site, args, status, expected):
    install(site, "import os; os.abort()")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-m", "autofit", *args.split()], env=env, capture_output=True, text=True)
    assert done.returncode == status and expected in done.stdout
