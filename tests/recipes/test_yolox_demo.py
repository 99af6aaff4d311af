"""``mps-recipes yolox-demo``. One quick run trains the model that the other tests use."""

import hashlib
import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert, box_iou

pytest.importorskip("yolox.config")

import cv2
from PIL import Image

from mps_ports.yolox._media import sources
from mps_recipes.__main__ import main
from mps_recipes.yolox_demo import tutorial
from mps_recipes.yolox_train import shapes


@pytest.fixture(scope="module")
def quick(tmp_path_factory, mps):
    """The folder with the results of ``yolox-demo --quick``."""
    out = tmp_path_factory.mktemp("quick")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["mps-recipes", "yolox-demo", "--quick", "--device", str(mps), "--out", str(out)])
        with pytest.raises(SystemExit) as stopped:
            main()
    assert not stopped.value.code
    return out


@pytest.fixture
def demo(recipe, quick, mps):
    """Run the recipe with the quick run's weights. It returns the error message, if any."""

    def run(*arguments):
        return recipe("yolox-demo", "--weights", quick / "best_ckpt.pth", "--device", mps, "--out", "out", *arguments)

    return run


def read(path):
    return json.loads(Path(path).read_text())


def names(record):
    return sorted(found["name"] for found in record["objects"])


def count_hits(annotation_file, detections_file):
    """Return the numbers of shapes found with the right class and an IoU over 0.5, of shapes, and of detections."""
    truth, records = read(annotation_file)["annotations"], read(detections_file)
    hits = 0
    for row in truth:
        box = box_convert(torch.tensor([row["bbox"]]), "xywh", "xyxy")
        objects = records[row["image_id"] - 1]["objects"]
        same_class = [found["box"] for found in objects if found["label"] + 1 == row["category_id"]]
        hits += bool(same_class) and bool(box_iou(box, torch.tensor(same_class)).max() > 0.5)
    return hits, len(truth), sum(len(record["objects"]) for record in records)


def test_quick_finds_the_shapes(quick, demo, mps, tmp_path):
    """The quick run's own pictures have only 19 shapes, too few to measure a rate on, so 96 pictures are added."""
    more = shapes.write(tmp_path, "more", 96, seed=0)
    assert demo("--path", more.image_folder) is None
    own_counts = count_hits(quick / "shapes/annotations/instances_demo.json", quick / "detections.json")
    hits, n_shapes, n_detections = np.add(own_counts, count_hits(more.annotation_file, "out/detections.json"))
    assert own_counts[0] > 0
    assert hits >= 0.9 * n_shapes
    assert hits >= 0.9 * n_detections
    assert read(quick / "metrics.json")["device"] == mps.type
    drawn, plain = (Image.open(quick / name) for name in ("annotated/0001.png", "shapes/demo/0001.png"))
    assert drawn.size == (4 * plain.width, 4 * plain.height)
    assert 0.5 < np.equal(drawn, plain.resize(drawn.size, Image.Resampling.NEAREST)).mean() < 1


def test_the_quick_model_has_a_high_ap(quick):
    last_epoch = torch.load(quick / "latest_ckpt.pth")["history"][-1]
    assert last_epoch["ap50"] > 0.9
    assert last_epoch["ap"] > 0.5


def test_a_folder_with_a_bad_file(demo, quick, tmp_path, capsys):
    with Image.open(quick / "shapes/demo/0001.png") as image:
        image.save("a.png")
        image.resize((256, 256)).convert("CMYK").save("a.jpg", quality=95)
    Path("bad.jpg").write_text("text")
    for _ in range(2):  # The second run finds the first one's results inside the folder.
        assert "not to their end: bad.jpg." in demo("--path", tmp_path)
    large, small, bad = read("out/detections.json")
    assert names(large) == names(small) == names(read(quick / "detections.json")[0])
    boxes = [torch.tensor([each["box"] for each in record["objects"]]) for record in (large, small)]
    assert box_iou(boxes[0], 4 * boxes[1]).amax(1).min() > 0.8
    assert "not an image" in bad["error"]
    assert "bad.jpg" in capsys.readouterr().err
    assert read("out/metrics.json")["skipped"] == ["bad.jpg"]
    assert sorted(path.name for path in Path("out/annotated").iterdir()) == ["a.jpg", "a.png"]


def test_a_video(demo, quick, capsys):
    writer = cv2.VideoWriter("shapes.avi", cv2.VideoWriter.fourcc(*"FFV1"), 12, (64, 64))
    for path in sorted((quick / "shapes/demo").iterdir()):
        writer.write(cv2.imread(str(path)))
    writer.release()
    assert demo("--path", "shapes.avi", "--batch-size", 5) is None
    records = read("out/detections.json")
    assert [record["frame"] for record in records] == list(range(12))
    assert list(map(names, records)) == list(map(names, read(quick / "detections.json")))
    most = {name: max(names(record).count(name) for record in records) for name in read("out/metrics.json")["objects"]}
    assert read("out/metrics.json")["most_at_once"] == most
    assert f"Most in one frame: {max(most.values())} " in capsys.readouterr().out
    video = cv2.VideoCapture("out/annotated/shapes.avi.mp4")
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (12, 12)
    whole = Path("shapes.avi").read_bytes()
    Path("half.avi").write_bytes(whole[: len(whole) * 2 // 3])
    assert "not to their end: half.avi." in demo("--path", "half.avi")
    *frames, fault = read("out/detections.json")
    assert f"Only {len(frames)} of the 12 frames" in fault["error"]
    assert read("out/metrics.json")["skipped"] == ["half.avi"]


def test_a_folder_of_pages_photos_and_videos(demo, quick, capsys):
    Path("in").mkdir()
    pictures = [Image.open(path).copy() for path in sorted((quick / "shapes/demo").iterdir())[:3]]
    pictures[0].save("in/pages.tif", save_all=True, append_images=pictures[1:])
    pictures[1].save("in/photo.HEIC", quality=-1, chroma=444)
    Path("in/a.jpg").touch()
    Path("in/notes.txt").touch()
    writer = cv2.VideoWriter("in/v.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 12, (64, 64))
    writer.write(np.asarray(pictures[0]))
    writer.release()
    class_names = [part for name in ("$a_b_c$", "two\nlines", "Жé") for part in ("--class-name", name)]
    assert "a.jpg" in demo("--path", "in", *class_names)
    assert "notes.txt" in capsys.readouterr().out
    bad, *pages, photo, frame = read("out/detections.json")
    assert (bad["file"], [page["page"] for page in pages], frame["frame"]) == ("a.jpg", [0, 1, 2], 0)
    labels = [sorted(found["label"] for found in record["objects"]) for record in (*pages, photo)]
    expected = [sorted(found["label"] for found in record["objects"]) for record in read(quick / "detections.json")]
    assert labels == [*expected[:3], expected[1]]
    drawings = sorted(path.relative_to("out/annotated").as_posix() for path in Path("out/annotated").rglob("*.???"))
    assert drawings == ["pages.tif", *(f"pages.tif/000{page}.png" for page in range(3)), "photo.HEIC.jpg", "v.mp4"]
    assert "would replace its input" in demo("--path", "out/annotated/v.mp4")


def test_large_photos_are_held_one_at_a_time(demo, quick, monkeypatch):
    read_page, images, held = sources.read_page, [], []

    def watched(page):
        held.append(sum(image() is not None for image in images))
        images.append(weakref.ref(image := read_page(page)))
        return image

    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(sources, "read_page", watched)
    # Each picture counts as a photo of 48 megapixels.
    for module, name in ((sources, "MAX_PIXELS_AHEAD"), (tutorial, "_MAX_PIXELS_DRAWN")):
        monkeypatch.setattr(module, name, getattr(module, name) * shapes.SIDE**2 // 48_000_000)
    assert demo("--path", quick / "shapes/demo") is None
    assert held == [0] * 12
    assert list(map(names, read("out/detections.json"))) == list(map(names, read(quick / "detections.json")))


def test_eval_gives_the_trainings_ap_and_each_classs(recipe, quick, mps, tmp_path):
    weights, split = quick / "best_ckpt.pth", shapes.write(tmp_path / "data", "val2017", 48, seed=0)

    def evaluate(*options):
        assert recipe("yolox-eval", "--weights", weights, "--data", split.folder, "--device", mps, *options) is None
        return read("results/yolox-eval/metrics.json")

    metrics = evaluate()
    assert metrics["ap"] == pytest.approx(torch.load(weights)["best_ap"], abs=1e-6)
    disc, square, triangle = (row["ap"] for row in metrics["classes"])
    assert (disc + square + triangle) / 3 == pytest.approx(metrics["ap"])
    # Classes are paired by name, whatever their ids. One that the model lacks scores 0, and one with no box has no AP.
    content = read(split.annotation_file)
    content["categories"][0].update(name="=1+1")
    split.annotation_file.write_text(json.dumps(content))
    assert "where the weights have 'disc'" in recipe("yolox-eval", "--weights", weights, "--data", split.folder)
    assert evaluate(*(f"--class-name={name}" for name in ("=1+1", "square", "triangle")))["ap"] == metrics["ap"]
    content["categories"].append({"id": 0, "name": "ring"})
    split.annotation_file.write_text(json.dumps(content))
    assert [row["ap"] for row in evaluate()["classes"]] == [None, 0, square, triangle]
    table = Path("results/yolox-eval/ap_by_class.csv").read_text(encoding="utf-8-sig")
    assert [line.split(",")[0] for line in table.splitlines()] == ["name", "ring", "'=1+1", "square", "triangle"]


def test_the_default_image_is_downloaded(demo, quick, served, monkeypatch):
    folder, address = served
    monkeypatch.setattr(tutorial, "DOG_URL", f"{address}/dog.jpg")
    assert "--path" in demo()
    Image.open(quick / "shapes/demo/0001.png").save(folder / "dog.jpg")
    monkeypatch.setattr(tutorial, "DOG_SHA256", hashlib.sha256((folder / "dog.jpg").read_bytes()).hexdigest())
    assert demo() is None
    assert read("out/detections.json")[0]["file"] == "dog.jpg"


def test_the_dog(recipe, real_data, mps):
    folder = real_data / "yolox"
    assert hashlib.sha256((folder / "dog.jpg").read_bytes()).hexdigest() == tutorial.DOG_SHA256
    arguments = ("--path", folder / "dog.jpg", "--weights", folder / "yolox_nano.safetensors", "--device", mps)
    assert recipe("yolox-demo", *arguments) is None
    assert names(read("results/yolox-demo/detections.json")[0]) == ["bicycle", "car", "dog"]


def test_bad_input(demo, quick):
    Path("folder").mkdir()
    assert "no images in folder" in demo("--path", "folder")
    for name in ("folder/bad.png", "bad.mp4"):
        Path(name).write_text("text")
    assert "None of the images" in demo("--path", "folder")
    assert "not an image" in demo("--path", "folder/bad.png")
    assert "neither an image nor a video" in demo("--path", "bad.mp4")
    assert "not for yolox_s" in demo("--path", quick / "shapes/demo", "--model", "yolox_s")
    assert "the names are for 1" in demo("--path", quick / "shapes/demo", "--class-name", "thing")
    assert demo("--path", "folder", "--confidence", "nan") == 2
    assert not Path("out/detections.json").exists()
