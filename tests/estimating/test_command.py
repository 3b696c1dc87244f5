"""`autofit estimate`, on the names and files that users give it."""

import http.server
import json
import os
import subprocess
import sys
import threading

import mxnet as mx
import pytest
from mxnet.gluon import nn

import autofit
from autofit.cli import main
from autofit.estimating.sources import LARGEST_FILE
from tests.support.nets import stack

SHAPE = "--shape 1,3,8,8"
MODELS = """
from mxnet.gluon import nn

def words(vocab=100, width=8):
    print("building")
    net = nn.HybridSequential()
    net.add(nn.Embedding(vocab, width), nn.Dense(vocab, flatten=False))
    return net

class Pair(nn.Block):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(10)

    def forward(self, left, extra=None, right=None):
        return self.dense(left), right

def distance(outputs, labels):
    return (outputs[0] - labels).abs() + outputs[1].sum()

def in_numpy_style():
    from mxnet import npx
    npx.set_np()
    return words()

def nothing():
    pass
"""


@pytest.fixture(autouse=True)
def exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("MXNET_HOME", str(tmp_path))
    (tmp_path / "my_models.py").write_text(MODELS)
    net = stack(nn.Conv2D(16, 3, prefix="größe_"), nn.BatchNorm(), nn.Activation("relu"), nn.Dense(4))
    net.initialize()
    net.hybridize()
    net(mx.nd.zeros((1, 3, 8, 8)))
    net.export("net")
    yield net
    sys.modules.pop("my_models", None)


@pytest.fixture
def reports(capfd):
    def run(args):
        assert main(["estimate", *args.split(), "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    return run


@pytest.fixture
def complaint(capfd):
    def run(args):
        try:
            status = main(["estimate", *args.split()])
        except SystemExit as exit:
            status = exit.code
        out, err = capfd.readouterr()
        assert status and not out
        assert err.count("\n") == 1, err
        return err

    return run


def test_a_zoo_model_as_a_table_and_a_plot(capfd, tmp_path):
    assert main(["estimate", "MobileNet0.25", "--shape", "1x3x32x32", "--memory-limit", "1GiB", "--plot", "a.png"]) == 0
    out = capfd.readouterr().out
    assert all(part in out for part in ("measured", "optimizer state", "heaviest layers", "Largest batch within 1 GiB"))
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["ssd_300_mobilenet0.25_voc", "yolo3_mobilenet0.25_voc"])
def test_a_detector_needs_no_more_than_its_name(reports, name):
    pytest.importorskip("gluoncv")
    (training,), (inference,) = (reports(f"{name} --method shapes {flag}") for flag in ("", "--inference"))
    assert training["batches"][-1]["peak_bytes"] > 2 * inference["batches"][-1]["peak_bytes"]


@pytest.mark.parametrize("method", ["measured", "shapes"])
def test_a_symbol_file_is_estimated_as_its_net(reports, exported, method):
    (report,) = reports(f"net-symbol.json {SHAPE} --method {method} --batch-size 5000 --optimizer adam")
    expected = autofit.estimate(exported, (1, 3, 8, 8), optimizer="adam", method="shapes").peak_bytes(5000)
    assert report["method"] == method
    assert report["batches"][0]["peak_bytes"] == pytest.approx(expected, rel=0.05 * (method == "measured"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_symbol_file_from_a_windows_editor(reports, tmp_path, encoding):
    args = f"net-symbol.json {SHAPE} --method shapes"
    expected, path = reports(args), tmp_path / "net-symbol.json"
    path.write_bytes(path.read_bytes().decode().replace("\n", "\r\n").encode(encoding))
    assert reports(args) == expected and "größe" in expected[0]["batches"][0]["layers"]


def test_a_symbol_file_that_ends_in_its_loss(reports):
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=10)
    mx.sym.SoftmaxOutput(scores, name="softmax").save("module-symbol.json")
    assert reports("module-symbol.json --shape 1,99")[0]["batches"][0]["parameters"] == 4 * 100 * 10


@pytest.mark.parametrize("model", ["my_models:words", "./my_models.py:words"])
def test_a_sweep(reports, model):
    found = reports(f"{model} width=4 --shape 1,35 vocab=100,50000000 --method shapes")
    assert [each["arguments"] for each in found] == [{"width": 4, "vocab": 100}, {"width": 4, "vocab": 50_000_000}]
    assert [each["batches"][0]["parameters"] for each in found] == [4 * 9 * 100, 4 * 9 * 50_000_000]


@pytest.mark.parametrize(
    ("args", "row"),
    [
        ("my_models:Pair --shape right=1,3 --shape left=1,5 --loss my_models:distance --label 1,10", 18),
        (f"net-symbol.json {SHAPE} --loss L2Loss --label 1,4", 196),
        ("pair.json --shape right=1,3 --shape left=1,5", 8),
    ],
)
def test_named_inputs_and_labels(reports, args, row):
    mx.sym.FullyConnected(mx.sym.concat(mx.sym.var("left"), mx.sym.var("right")), num_hidden=2).save("pair.json")
    assert reports(f"{args} --batch-size 10")[0]["batches"][0]["inputs"] == 4 * 10 * row


def test_a_sweep_ends_in_a_comparison(capfd, tmp_path):
    args = "estimate my_models:words vocab=100,200 --shape 1,35 --memory-limit 1GiB --plot a.svg"
    assert main(args.split()) == 0
    header, _, small, large = capfd.readouterr().out.splitlines()[-4:]
    assert header.endswith("largest batch") and int(small.split()[-1]) > int(large.split()[-1])
    assert "limit, 1 GiB" in (tmp_path / "a.svg").read_text()


def test_weights_are_never_downloaded(complaint, monkeypatch):
    asked = []

    class Zoo(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Zoo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MXNET_GLUON_REPO", f"http://127.0.0.1:{server.server_port}/")
        try:
            assert "never does" in complaint(f"resnet18_v1 pretrained=True root={os.getcwd()}")
        finally:
            server.shutdown()
    assert not asked


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("resnet50v1", "resnet50_v1"),
        ("resnet18_v1 colour=red", "colour"),
        (f"gone-symbol.json {SHAPE}", "No such file"),
        (f"./ {SHAPE}", "not a file"),
        (f"net-0000.params {SHAPE}", "not JSON"),
        ("net-symbol.json", "--shape"),
        (f"net-symbol.json {SHAPE} depth=3", "no arguments"),
        ("net-symbol.json --shape 1,3,x", "whole numbers"),
        ("net-symbol.json --shape 1,0,8,8", "whole numbers"),
        ("net-symbol.json --shape 1,3", "(1, 3)"),
        ("net-symbol.json --shape 1,3,1,1", "(1, 3, 1, 1)"),
        ("net-symbol.json --shape 1,3,9999999999,9999999999", "allows"),
        (f"net-symbol.json {SHAPE} --batch-size 0", "whole numbers"),
        (f"net-symbol.json {SHAPE} --batch-size {10**20}", "allows"),
        (f"net-symbol.json {SHAPE} --memory-limit lots", "6GiB"),
        (f"net-symbol.json {SHAPE} --plot no/folder/a.png", "Cannot write"),
        (f"net-symbol.json {SHAPE} --plot a.docx", "Cannot write"),
        (f"net-symbol.json {SHAPE} --optimizer-param momentum=0,1", "cannot be swept"),
        (f"no_models:words {SHAPE}", "No module named"),
        (f"my_models:wards {SHAPE}", "wards"),
        (f"my_models:nothing {SHAPE}", "Gluon block"),
        ("my_models:words", "--shape"),
        ("my_models:Pair --shape lift=1,5", "left, extra, right"),
        ("my_models:Pair --shape right=1,5", "also needs the input 'left'"),
        ("net-symbol.json --shape image=1,3,8,8", "begin with data"),
        (f"net-symbol.json {SHAPE} --label 1,4", "--loss"),
        (f"net-symbol.json {SHAPE} --loss L3Loss", "L2Loss"),
        (f"my_models:words vocab {SHAPE}", "NAME=VALUE"),
        (f"my_models:words vocab={10**19} --shape 1,35", "allows"),
        (f"my_models:words vocab={'1,' * 65}", "limit is 64"),
    ],
)
def test_a_bad_command_gets_one_line(complaint, args, expected):
    assert expected in complaint(args)


def _with_node(**changes):
    def damage(text):
        graph = json.loads(text)
        graph["nodes"][3].update(changes)  # the convolution
        return json.dumps(graph)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: '{"name": "another kind"}',
        lambda text: "[" * 10**6,
        _with_node(op="Convolusion"),
        _with_node(attrs={"kernel": "wide"}),
        _with_node(inputs=[[99, 0, 0]]),
        _with_node(inputs=[]),
        _with_node(inputs=[[0, 0, 0]]),
    ],
)
def test_a_damaged_file_gets_one_line(complaint, tmp_path, damage):
    (tmp_path / "bad.json").write_text(damage((tmp_path / "net-symbol.json").read_text()))
    assert "bad.json" in complaint(f"bad.json {SHAPE}")


def test_a_huge_file_is_not_read(complaint):
    os.truncate("net-symbol.json", 1000 * LARGEST_FILE)
    assert "the limit is 64 MiB" in complaint(f"net-symbol.json {SHAPE}")


def test_a_function_that_turns_on_the_numpy_interface(reports):
    (classic,) = reports("my_models:words --shape 1,5 --method shapes")
    try:
        (found,) = reports("my_models:in_numpy_style --shape 1,5 --method shapes")
    finally:
        mx.npx.reset_np()
    assert [each["peak_bytes"] for each in found["batches"]] == [each["peak_bytes"] for each in classic["batches"]]


CRASHING = """
import ctypes
import mxnet as mx

class Crashing(mx.gluon.nn.Dense):
    def forward(self, x):
        if type(x) is mx.nd.NDArray and x.shape[0] == 3:
            libc = ctypes.CDLL(None)
            libc.on_exit(libc.pause, None)  # after a crash, `exit` may wait for a lock that nobody will release
            ctypes.string_at(0)
        return super().forward(x)

def build():
    return Crashing(4)
"""


@pytest.mark.parametrize(
    ("flags", "status", "told"), [((), 0, "from shapes alone"), (("--method", "measured"), 1, "Use --method shapes")]
)
def test_a_trial_that_crashes(flags, status, told, tmp_path):
    (tmp_path / "crashing.py").write_text(CRASHING)
    command = [sys.executable, "-m", "autofit", "estimate", "crashing:build", "--shape", "1,8", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == status and told in done.stderr.splitlines()[-1]
    assert ("Training, from shapes" in done.stdout) == (status == 0)
