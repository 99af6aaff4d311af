"""Labels in COCO's format and YOLO's, as people and their tools save them."""

import json

import numpy as np
import pytest

pytest.importorskip("yolox.config")

from PIL import Image
from yolox.config import YoloxConfig
from yolox.data import CocoDataset

from mps_ports.yolox import Detections
from mps_recipes._shared.run import Run
from mps_recipes.yolox_train import shapes
from mps_recipes.yolox_train.data import Batches
from mps_recipes.yolox_train.evaluation import score
from mps_recipes.yolox_train.images import Images, account_for_files
from mps_recipes.yolox_train.labels import find_split

SIZE = (96, 96)


@pytest.fixture
def split(tmp_path):
    return shapes.write(tmp_path / "data", "images", 4, seed=0)


@pytest.fixture
def run(tmp_path):
    return Run("yolox-train", quick=False, device="cpu", out=tmp_path / "out", seed=0)


@pytest.fixture
def clean(split):
    return Images(split, SIZE, "val")


def edit(split, change, encoding="utf-8"):
    content = json.loads(split.annotation_file.read_text())
    for table in ("images", "annotations", "categories"):
        for row in content[table]:
            change(row)
    split.annotation_file.write_text(json.dumps(content), encoding=encoding)


def assert_same_boxes(actual, expected):
    assert actual.paths == expected.paths
    for rows, expected_rows in zip(actual.rows, expected.rows, strict=True):
        np.testing.assert_allclose(rows, expected_rows, atol=1e-9, equal_nan=False)


def test_categories_of_one_name_are_one_class(split, clean):
    """Roboflow adds a parent category without boxes, which can have the name of a class."""
    content = json.loads(split.annotation_file.read_text())
    content["categories"] += [{"id": 0, "name": "disc"}, {"id": 9, "name": "square"}]
    next(row for row in content["annotations"] if row["category_id"] == 2)["category_id"] = 9
    split.annotation_file.write_text(json.dumps(content))
    images = Images(split, SIZE, "val")
    assert images.class_names == clean.class_names
    assert_same_boxes(images, clean)


def test_the_samples_are_upstreams(split, clean):
    upstream = CocoDataset(str(split.folder), split.annotations, split.images, SIZE)
    for index in range(4):
        np.testing.assert_equal(clean.pull_item(index)[:3], upstream.pull_item(index)[:3])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "change",
    [
        lambda row: row.update(area=0),
        lambda row: [row.pop(field, None) for field in ("iscrowd", "area", "width", "height")],
        lambda row: row.update({key: f"x{value}" for key, value in row.items() if key.endswith("id")}),
        lambda row: row.update({key: str(value) for key, value in row.items() if key in ("id", "width", "iscrowd")}),
        lambda row: "bbox" in row and row.update(id=0, bbox=list(map(str, row["bbox"]))),
    ],
)
def test_coco_as_people_save_it(split, clean, change, encoding):
    edit(split, change, encoding)
    images = Images(split, SIZE, "val")
    assert_same_boxes(images, clean)
    assert images.class_names == clean.class_names


def test_what_is_left_out_is_named(split, run, capsys):
    (split.image_folder / "extra.png").write_bytes((split.image_folder / "0001.png").read_bytes())
    edit(split, lambda row: "bbox" in row and row["id"] == 1 and row.update(bbox=[70, 0, 5, 5]))
    account_for_files(run, Images(split, SIZE, "val", run))
    boxes, files = capsys.readouterr().out.splitlines()
    assert "left out: 1" in boxes
    assert "extra.png" in files


def test_a_crowded_image_keeps_every_box_and_can_score_one(split):
    content = json.loads(split.annotation_file.read_text())
    corners = [[4 * column, 4 * row] for row in range(15) for column in range(15)]
    content["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": [*corner, 3, 3]} for corner in corners]
    content["images"] = content["images"][:1]
    split.annotation_file.write_text(json.dumps(content))
    images = Images(split, SIZE, "val")
    [(_, labels)] = Batches(images, YoloxConfig("custom", input_size=SIZE), 1).of_epochs([((0, 0), False)])
    assert (labels[0, :, 3] > 0).sum() == 225
    boxes = np.hstack([corners, np.add(corners, 3)]).astype(float)
    perfect = Detections(boxes, np.ones(225), np.zeros(225, int), ["disc"] * 225)
    assert score([perfect], images).means() == pytest.approx({"ap": 1, "ap50": 1})
    assert score([perfect[[]]], images).means() == {"ap": 0, "ap50": 0}


@pytest.fixture
def yolo(split, clean, run):
    """Return a function that writes the same labels in YOLO's format, and reads them."""

    def read(settings="val: images\nnames: [a, b, c]", line="{label:g} {x} {y} {width} {height}\n", folder="labels"):
        (split.folder / folder).mkdir(exist_ok=True)
        for path, rows in zip(clean.paths, clean.rows, strict=True):
            text = ""
            for (left, top, width, height), label in zip(rows[:, :4] / shapes.SIDE, rows[:, 4], strict=True):
                edges = {"left": left, "top": top, "right": left + width, "bottom": top + height}
                box = {"x": left + width / 2, "y": top + height / 2, "width": width, "height": height}
                text += line.format(label=label, **box, **edges)
            (split.folder / folder / f"{path.stem}.txt").write_text(text, encoding="utf-8")
        (split.folder / "list.txt").write_text("".join(f"./images/{path.name}\n" for path in clean.paths))
        (split.folder / "data.yaml").write_text(settings, encoding="utf-8-sig")
        return Images(find_split(run, split.folder, "val2017", "absent.json"), SIZE, "val", run)

    return read


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"folder": "images"},
        {"settings": "path: /elsewhere/data\nval: [list.txt]\nnames: {1: b, 0: a, 2: c}"},
        {"settings": "val: ../images\nnc: 3\nnames: ['a', 'b', 'c']"},
        {"line": " {label}\t{x}  {y} {width} {height:e} \r\n\r\n"},
        {"line": "{label:g} {left} {top} {right} {y} {x} {bottom}\n"},
    ],
)
def test_yolo_labels_give_the_same_boxes(yolo, clean, style):
    images = yolo(**style)
    assert_same_boxes(images, clean)
    assert images.class_names == ["a", "b", "c"]


def test_a_yaml_file_of_any_name_and_a_list_that_starts_from_the_current_folder(yolo, split, clean, run, monkeypatch):
    yolo("val: list.txt\nnames: [a, b, c]")
    monkeypatch.chdir(split.folder.parent)
    (split.folder / "list.txt").write_text("".join(f"data/images/{path.name}\n" for path in clean.paths))
    (split.folder / "data.yaml").rename(split.folder / "shapes.yml")
    images = Images(find_split(run, split.folder, "val2017", "absent.json"), SIZE, "val", run)
    assert [path.resolve() for path in images.paths] == clean.paths
    (split.folder / "other.yaml").touch()
    with pytest.raises(ValueError, match="several YAML files"):
        find_split(run, split.folder, "val2017", "absent.json")


def test_yolo_names_stay_text(yolo):
    assert yolo("val: images\nnames: [no, 007, Ж]").class_names == ["no", "007", "Ж"]


@pytest.mark.parametrize(
    ("style", "message"),
    [
        ({"line": "0 10 10 20 20\n"}, r"Line 1 of .*0001.txt.*fractions"),
        ({"line": "3 .5 .5 .1 .1\n"}, "from 0 to 2"),
        ({"line": "0 0,5 0,5 0,1 0,1\n"}, "expected a class's number"),
        ({"line": "0 .5 .5 .1 .1 .9\n"}, "expected a class's number"),
        ({"folder": "elsewhere"}, "has a file of labels"),
        ({"settings": "val: images\nnames: {1: a}"}, "needs 'names'"),
        ({"settings": "val: images\nnames: [a]\nnc: 3"}, "its 'nc' is 3"),
        ({"settings": "names: [a]"}, "needs 'val'"),
        ({"settings": "val: gone\nnames: [a]"}, "there is no .*gone"),
        ({"settings": "names: [a"}, "not valid YAML"),
    ],
)
def test_bad_yolo_labels_are_named(yolo, style, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        yolo(**style)


def test_corners_in_place_of_sides_are_refused(split):
    def to_corners(row):
        if "bbox" in row:
            left, top, width, height = row["bbox"]
            row["bbox"] = [left, top, left + width, top + height]

    edit(split, to_corners)
    with pytest.raises(ValueError, match="seem to be left, top, right and bottom"):
        Images(split, SIZE, "val")


def test_centres_in_cocos_format_are_refused(split):
    edit(split, lambda row: "bbox" in row and row.update(bbox=[50, 50, 28, 28]))
    with pytest.raises(ValueError, match="seem to be centre x, centre y, width and height"):
        Images(split, SIZE, "val")


@pytest.mark.parametrize(("box", "form"), [("0 0 .9 .9", "left, top, right"), (".1 .5 .4 .4", "left, top, width")])
def test_corners_in_yolos_format_are_refused(yolo, box, form):
    with pytest.raises(ValueError, match=f"seem to be {form}"):
        yolo(line=f"0 {box}\n")


def test_a_labelled_image_of_several_pages_is_refused(split, clean):
    with Image.open(clean.paths[0]) as image:
        image.copy().save(clean.paths[0], save_all=True, append_images=[image.rotate(90)])
    with pytest.raises(ValueError, match="2 pages, and its labels do not say which"):
        Images(split, SIZE, "val")
