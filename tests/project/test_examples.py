import codecs
import importlib
import os
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from mxnet import gluon, nd
from PIL import Image

from autofit.sizes import parse_size
from examples import word_model
from examples.common import digits, folders, text
from tests.support import memcap
from tests.support.isolation import isolated

STORY = "The café’s owner said, “We’re open.”\nNobody came - it rained.\n\nThe owner didn't mind.\n"  # noqa: RUF001


def capped(name, *argv):
    """Runs an example on a device the size of its memory limit."""
    example = importlib.import_module(f"examples.{name}")
    memcap.set_cap(parse_size(example.parse(argv).memory_limit))
    return example.main(argv), memcap.refusals()


@pytest.mark.parametrize("name", ["detection", "segmentation"])
@pytest.mark.sampled(1)
def test_an_example_trains_a_batch_that_exceeds_its_limit(name):
    (plan, _, score), refusals = isolated(capped, name, "--steps", "2")
    assert refusals == 0
    assert plan.recompute or plan.micro_batch < plan.batch
    assert 0 <= score <= 1


def test_one_large_picture_is_segmented_under_a_limit_far_below_its_need(tmp_path):
    argv = "--size", "512", "--steps", "2", "--memory-limit", "40MiB", "--out", str(tmp_path / "out.png")
    (plan, loss, _), refusals = isolated(capped, "large_picture", *argv)
    assert refusals == 0 and "strips" in plan.reason
    assert Image.open(tmp_path / "out.png").size == (512, 512)
    assert loss == pytest.approx(isolated(segment_plainly, *argv).loss, rel=1e-3)


def segment_plainly(*argv):
    return importlib.import_module("examples.large_picture").main([*argv, "--plain"])


def classify_plainly(*argv):
    return importlib.import_module("examples.classification").main([*argv, "--plain"])


def test_classification_under_its_limit_follows_the_unlimited_run():
    result, refusals = isolated(capped, "classification", "--steps", "2")
    assert refusals == 0
    assert result.plan.recompute
    assert result.loss == pytest.approx(isolated(classify_plainly, "--steps", "2").loss, rel=1e-3)


def demonstrated():
    return importlib.import_module("examples.demo").show_a_split()


def test_the_demonstration_shows_a_split_within_its_limit():
    plan, peak, plain_peak, report = isolated(demonstrated)
    assert plan.micro_batch < plan.batch and peak <= plan.budget < plain_peak and report


def fail_plainly():
    with pytest.raises(Exception, match="Failed to allocate"):
        capped("classification", "--steps", "2", "--plain")
    os._exit(0)  # MXNet's destructors may trip over what the failure left


def test_classification_fails_with_gluons_trainer_under_the_same_cap():
    isolated(fail_plainly)


def train_words(words, numbers, *argv):
    args = word_model.parse(argv)
    memcap.set_cap(0 if args.plain else parse_size(args.memory_limit))
    return word_model.train(args, words, numbers), memcap.refusals()


def test_the_word_model_follows_the_unlimited_run_at_any_vocabulary():
    tokens, sizes = text.read_tokens(), []
    argv = ["--steps", "6", "--dropout", "0", "--held-out", "1000", "--length", "20", "--batch-size", "32"]
    argv += ["--width", "32", "--memory-limit", "80MiB"]
    for vocab in (2_000, 10_000, 26_000):
        words, numbers = text.numbered(tokens, vocab)
        assert len(words) == vocab
        (plan, _, perplexity), refusals = isolated(train_words, words, numbers, *argv)
        (*_, unlimited), _ = isolated(train_words, words, numbers, *argv, "--plain")
        assert refusals == 0
        assert perplexity == pytest.approx(unlimited, rel=0.005)
        assert perplexity < 0.9 * vocab  # an untrained model would pass the line above too
        sizes.append(plan.micro_batch)
    assert sizes[0] > sizes[1] > sizes[2]


def test_the_word_model_fits_its_default_limit_and_exports(tmp_path):
    prefix = tmp_path / "out" / "model"
    (plan, *_), refusals = isolated(capped, "word_model", "--steps", "2", "--held-out", "500", "--export", str(prefix))
    assert refusals == 0
    assert plan.micro_batch < plan.batch
    net = gluon.SymbolBlock.imports(f"{prefix}-symbol.json", ["data0", "data1", "data2"], f"{prefix}-0000.params")
    logits, *_ = net(nd.zeros((3, 2)), nd.zeros((1, 2, 128)), nd.zeros((1, 2, 128)))
    nd.waitall()  # nothing of this test is to run during the next
    assert np.isfinite(logits.asnumpy()).all()
    assert logits.shape == (6, len(Path(f"{prefix}-words.txt").read_text("utf-8").splitlines())) == (6, 10_000)


def test_a_gru_learns_the_users_text(tmp_path):
    (tmp_path / "story.txt").write_text(STORY * 40, "utf-16")
    argv = ["--data", str(tmp_path), "--encoding", "utf-16", "--cell", "gru", "--batch-size", "8", "--steps", "20"]
    (*_, perplexity), _ = isolated(capped, "word_model", *argv)
    assert perplexity < 2


def tokens_of(folder, content, *encoding):
    (folder / "story.txt").write_bytes(content)
    return text.read_tokens(folder, *encoding)


@pytest.mark.parametrize(
    "content",
    [
        STORY.encode(),
        codecs.BOM_UTF8 + STORY.encode(),
        STORY.replace("\n", "\r\n").encode(),
        STORY.replace("\n", "\r").encode(),
        STORY.replace("\n", " \t\n").replace(" ", "\u00a0").rstrip().encode(),
        unicodedata.normalize("NFD", STORY).encode(),
    ],
    ids=["clean", "bom", "crlf", "cr", "spaces", "decomposed"],
)
def test_text_gives_the_same_tokens_however_it_was_saved(content, tmp_path):
    (tmp_path / "._story.txt").write_bytes(b"\0\5\26\7")
    expected = (
        "the café's owner said , \" we're open . \" <eos> nobody came - it rained . <eos> the owner didn't mind . <eos>"
    )
    assert tokens_of(tmp_path, content) == expected.split()


@pytest.mark.parametrize(("story", "encoding"), [(STORY, "cp1252"), (STORY, "utf-16"), ("Plain words.", "utf-16-le")])
def test_another_encoding_is_asked_for_and_then_read(story, encoding, tmp_path):
    with pytest.raises(SystemExit, match=r"story\.txt.*--encoding"):
        tokens_of(tmp_path, story.encode(encoding))
    assert tokens_of(tmp_path, story.encode(encoding), encoding) == tokens_of(tmp_path, story.encode())


def test_windows_pair_each_word_with_the_next():
    windows = text.windows(np.arange(21), 2, 4)
    words, targets = (np.concatenate(each) for each in zip(*windows))
    assert [len(each) for each, _ in windows] == [4, 4, 1]
    assert words.T.tolist() == [list(range(9)), list(range(10, 19))]
    assert (targets == words + 1).all()


def annotation(boxes):
    sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = [f"<object><name> n{box[4]:.0f} </name><bndbox>{sides.format(*box)}</bndbox></object>" for box in boxes]
    return f"<annotation>{''.join(objects)}</annotation>"


@pytest.fixture
def voc(tmp_path):
    """Ten canvases in Pascal VOC's layout, the last without objects, and sorted into two classes as well."""
    outlined, boxed = digits.for_segmentation(48), digits.for_detection(48)
    for folder in ("JPEGImages", "Annotations", "SegmentationClass", "classes/even", "classes/odd"):
        (tmp_path / folder).mkdir(parents=True)
    for number in range(10):
        (pixels, mask), (_, boxes) = outlined.load(number), boxed.load(number)
        Image.fromarray(pixels).save(tmp_path / f"JPEGImages/{number}.JPG")
        Image.fromarray(pixels[:, :, 0]).save(tmp_path / f"classes/{['even', 'odd'][number % 2]}/{number}.png")
        Image.fromarray(mask.astype(np.uint8)).convert("P").save(tmp_path / f"SegmentationClass/{number}.png")
        boxes = boxes[boxes[:, 4] >= 0] if number < 9 else []
        (tmp_path / f"Annotations/{number}.xml").write_text(annotation(boxes), "utf-8-sig")
    (tmp_path / "classes/odd/Thumbs.db").write_bytes(b"\0")
    return tmp_path


@pytest.mark.parametrize(("name", "folder"), [("classification", "classes"), ("detection", ""), ("segmentation", "")])
def test_an_example_trains_on_the_users_pictures(name, folder, voc):
    argv = ["--data", str(voc / folder), "--steps", "2"]
    (plan, _, score), refusals = isolated(capped, name, *argv)
    assert (plan.batch, refusals) == (8, 0)
    assert 0 <= score <= 1


def test_labels_are_read_and_resized_with_their_pictures(voc):
    boxed, outlined = folders.for_detection(voc, 96), folders.for_segmentation(voc, 96)
    boxes, found = digits.for_detection(48).load(0)[1], boxed.load(boxed.items[0])[1]
    boxes, found = boxes[boxes[:, 4] >= 0], found[found[:, 4] >= 0]
    np.testing.assert_array_equal(found[:, :4], 2 * boxes[:, :4])
    assert [boxed.classes[int(each)] for each in found[:, 4]] == [f"n{each:.0f}" for each in boxes[:, 4]]
    mask = digits.for_segmentation(48).load(0)[1]
    assert mask.min() == -1
    np.testing.assert_array_equal(outlined.load(outlined.items[0])[1][::2, ::2], mask)


def test_a_turned_photo_and_a_deep_scan_read_as_they_look(voc):
    pictures, path = folders.for_classification(voc / "classes", 48), voc / "classes/even/0.png"
    expected, label = pictures.load((path, "even"))
    assert pictures.classes[label] == "even"
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(expected)).save(path, exif=turned)
    np.testing.assert_array_equal(pictures.load((path, "even"))[0], expected)
    Image.fromarray(expected[:, :, 0].astype(np.uint16) * 257).save(path)
    np.testing.assert_array_equal(pictures.load((path, "even"))[0], expected)


@pytest.mark.parametrize(
    ("spoil", "read", "message"),
    [
        (lambda voc: None, lambda voc, _: text.read_tokens(voc), "no .txt file"),
        (lambda voc: None, lambda voc, _: folders.for_classification(voc / "JPEGImages", 8), "2 or more classes"),
        (lambda voc: (voc / "JPEGImages/3.JPG").unlink(), folders.for_detection, "3.xml has no picture"),
        (
            lambda voc: (voc / "Annotations/3.xml").write_text("<a><object/></a>"),
            folders.for_detection,
            "3.xml.*bndbox",
        ),
        (lambda voc: (voc / "SegmentationClass/3.png").write_text("?"), folders.for_segmentation, "Cannot read.*3.png"),
        (lambda voc: Image.new("RGB", (8, 8)).save(voc / "SegmentationClass/3.png"), folders.for_segmentation, "RGB"),
    ],
)
def test_bad_data_is_named(spoil, read, message, voc):
    spoil(voc)
    with pytest.raises(SystemExit, match=message):
        read(voc, 32)
