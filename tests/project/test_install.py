"""autofit outside its checkout, and where MXNet is missing."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TRAIN = """
import autofit, mxnet as mx, sys
assert autofit.__file__.startswith(sys.argv[1]), autofit.__file__
net = mx.gluon.nn.Dense(3)
net.initialize()
trainer = autofit.Trainer(net, "sgd", micro_batch=2)
with mx.autograd.record():
    out = net(mx.nd.random.normal(shape=(5, 4)))
out.backward()
trainer.step(5)
assert trainer.plan.sizes == (2, 2, 1) and net.bias.grad().asnumpy().tolist() == [5, 5, 5]
"""


def python(*args, cwd, **env):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env={**os.environ, **env}, text=True, capture_output=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.sampled(1)
def test_installed_elsewhere_it_trains(source, tmp_path):
    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
    package, site = f"git+file://{tmp_path}/clone", tmp_path / "site"
    if source == "wheel":
        assert python("-m", "build", "--wheel", "clone", cwd=tmp_path).returncode == 0
        (package,) = tmp_path.glob("clone/dist/*.whl")
    installed = python("-m", "pip", "install", "--no-deps", "--target", site, package, cwd=tmp_path)
    assert installed.returncode == 0, installed.stderr
    assert [path.name.partition("-")[0] for path in site.glob("*.dist-info")] == ["mxnet_autofit"]
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "readme.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    for args in (("train.py", site), ("readme.py",), (site / "bin/autofit", "--version")):
        done = python(*args, cwd=tmp_path, PYTHONPATH=str(site))
        assert done.returncode == 0, done.stderr
    assert {path.relative_to(site) for path in site.glob("autofit/**/*.py")} == {
        path.relative_to(tmp_path / "clone") for path in tmp_path.glob("clone/autofit/**/*.py")
    }


@pytest.mark.parametrize(
    ("damage", "cure"),
    [
        ("sys.modules['mxnet'] = None", 'pip install ".[cpu]"'),
        ("import numpy; numpy.__version__ = '1.26.4'; del numpy.__getattr__", 'pip install "numpy<1.24"'),
    ],
    ids=["no mxnet", "numpy without np.bool"],
)
def test_the_import_error_says_what_to_install(damage, cure):
    done = python("-c", f"import sys; {damage}; from autofit import Trainer", cwd=ROOT)
    assert done.stderr.splitlines()[-1].startswith("ImportError") and cure in done.stderr
