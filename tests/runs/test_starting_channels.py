"""`--init` on data that lists its channels in another order than the starting model's."""

import json

import pytest
import toy

import segwright


def write_data(root, names, first):
    rows = [",".join(["case", *(f"image{n}" for n in range(len(names))), "label"])]
    for index in range(first, first + 3):
        image, label = toy.blobs((32, 32), index)
        for name in names:
            toy.save(
                root / f"p{index}_{name}.png", (image if name == "t1" else 255 - image).clip(0, 255).astype("uint8")
            )
        toy.save(root / f"p{index}_seg.png", label.astype("uint8"))
        rows.append(",".join([f"p{index}", *(f"p{index}_{name}.png" for name in [*names, "seg"])]))
    (root / "cases.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    root = tmp_path_factory.mktemp("start")
    segwright.train(write_data(root / "data", ["t1", "flair"], 0), root / "run", steps=2, settings=toy.TINY, quiet=True)
    return root / "run"


def test_files_are_put_in_the_order_of_the_starting_model(start, tmp_path):
    weights = []
    for names in (["t1", "flair"], ["flair", "t1"]):
        data = write_data(tmp_path / names[0] / "data", names, 10)
        run = data.parent / "run"
        segwright.train(data, run, steps=1, init=start, quiet=True)
        model = segwright.train(data, run, steps=2, quiet=True)
        assert json.loads((run / "run.json").read_text())["data"]["reading"]["file_names"] == ["t1", "flair"]
        weights.append(model.ensemble.weights[0]()["encoder.0.0.conv.weight"])
    assert weights[0].equal(weights[1])


def test_another_declared_order_is_kept_with_a_warning(start, tmp_path, caplog):
    data = write_data(tmp_path / "data", ["flair", "t1"], 10)
    toy.describe(data, channel_names={"0": "FLAIR", "1": "T1"})
    segwright.train(data, tmp_path / "run", steps=1, init=start)
    assert "trained on the channels t1, flair, but this data declares another order" in caplog.text
