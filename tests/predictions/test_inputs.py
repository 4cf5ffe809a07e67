"""Files and layouts as users have them, through training, prediction and evaluation."""

import shutil
import unicodedata
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import stores
import toy
from PIL import Image

import segwright
from segwright import InputError, Volume
from segwright.data.images.loading import read_image
from segwright.data.layouts.datasets import find_dataset
from segwright.data.reader import CaseReader
from segwright.storage.checkpoint import read_checkpoint

SHAPE = (14, 20, 20)  # square slices, so that a transposed label would fit too
CASES = [
    (image.clip(0, 255).astype(np.uint8), label.astype(np.uint8))
    for image, label in (toy.blobs(SHAPE, i) for i in range(3))
]


def stored(root, images=".nii.gz", labels=".nii.gz"):
    for index, (image, label) in enumerate(CASES):
        stores.store(root / "images", f"c{index}", images, image)
        if labels:
            stores.store(root / "labels", f"c{index}", labels, label)
    return root


def trained(data, run, **settings):
    segwright.train(data, run, steps=4, settings=toy.BARE | settings, quiet=True)
    tensors = read_checkpoint(run / "checkpoints" / "final.safetensors").tensors
    return np.concatenate([tensors[key].flatten() for key in sorted(tensors)])


def read_case(dataset, name, *, trust_grid=False):
    return CaseReader("semantic", dataset, threshold=None, trust_grid=trust_grid).read_files(dataset.cases[name])


def labels_of(data):
    dataset = find_dataset(data)
    dataset = replace(dataset, description=replace(dataset.description, overlap=False))
    pairs = (read_case(dataset, name) for name in dataset.cases)
    return dataset.description.classes, [label.in_order("zyx").array[0] for _, label in pairs]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The run on NIfTI files, its weights and its mask of the first case."""
    root = stored(tmp_path_factory.mktemp("clean"))
    weights = trained(root, root / "run")
    return root / "run", weights, segwright.load(root / "run").predict(root / "images/c0.nii.gz").in_order("zyx").array


@pytest.mark.parametrize(
    ("images", "labels"),
    [(kind, kind) for kind in stores.WRITERS] + [("-dicom", "-slices"), (".h5", ".nrrd"), (".mha", ".ome.tif")],
)
def test_the_format_changes_no_result(command, clean, tmp_path, images, labels):
    data = stored(tmp_path / "data", images, labels)
    settings = {"spacing": stores.SPACING} if images == "-slices" else {}
    settings["report.private"] = False  # its pictures read the images again
    np.testing.assert_array_equal(trained(data, tmp_path / "run", **settings), clean[1])
    for _ in range(2):
        assert command("predict", tmp_path / "run", data / "images", "-o", tmp_path / "out").status == 0
    ending = {"-dicom": ".nii.gz", "-slices": ".tif"}.get(images, images)
    np.testing.assert_array_equal(segwright.read(tmp_path / "out" / f"c0{ending}").in_order("zyx").array, clean[2])
    expected = segwright.evaluate(clean[0] / "validation", clean[0].parent)["mean"]["dice"]
    assert segwright.evaluate(tmp_path / "run" / "validation", data)["mean"]["dice"] == expected
    assert len(segwright.evaluate(tmp_path / "out", data / "labels")["cases"]) == 3


@pytest.mark.parametrize("kind", ["-dicom", "-slices", ".ome.zarr"])
def test_one_folder_is_one_volume(command, clean, tmp_path, kind):
    folder = stores.store(tmp_path, "scan", kind, CASES[0][0])
    assert "1 mask(s)" in command("predict", clean[0], folder, "-o", tmp_path / "out").out
    assert command("predict", clean[0], folder, "-o", folder).status == 2


@pytest.mark.parametrize("kind", [".hdr", ".mhd", ".nhdr"])
def test_a_shells_glob_over_headers_and_voxels_is_one_case_each(command, clean, tmp_path, kind):
    files = (stored(tmp_path, kind, None) / "images").iterdir()
    assert "3 mask(s)" in command("predict", clean[0], *files, "-o", tmp_path / "out").out


@pytest.mark.parametrize("kind", [".hdr", ".mhd", "-dicom", ".ome.zarr"])
def test_changed_voxels_behind_the_same_header_are_other_data(tmp_path, kind):
    data = stored(tmp_path / "data", kind)
    trained(data, tmp_path / "run")
    shutil.rmtree(data / "images")
    for index, (image, _) in enumerate(CASES):
        stores.store(data / "images", f"c{index}", kind, image // 2)
    with pytest.raises(InputError, match="other data"):
        trained(data, tmp_path / "run")


@pytest.mark.parametrize(
    "text",
    [
        "case,image,label\n{rows}",
        "\ufeffMy study;;\r\n\r\nCase;Image path;MASK\r\n;;\r\n{semicolons}",
        "Note\tImage\tLabel\n{tabs}",
    ],
)
def test_a_table_of_cases_is_data(command, clean, tmp_path, text):
    data = stored(tmp_path / "data")
    rows = "".join(f"c{i}, images\\c{i}.nii.gz,{data}/labels/c{i}.nii.gz\n" for i in (2, 0, 1))
    table = data / "Cases.CSV"
    table.write_text(text.format(rows=rows, semicolons=rows.replace(",", ";"), tabs=rows.replace(",", "\t")), "utf-8")
    np.testing.assert_array_equal(trained(table, tmp_path / "run"), clean[1])
    assert command("predict", tmp_path / "run", table, "-o", tmp_path / "out").status == 0
    assert list(segwright.evaluate(tmp_path / "out", table)["cases"]) == ["c0", "c1", "c2"]


def test_a_table_gives_channels_groups_and_names_by_folder(tmp_path):
    toy.touch(tmp_path, *(f"{case}/{name}.nii" for case in "ab" for name in ("t1", "t2", "seg")))
    rows = "".join(
        f"{case}/t2.nii,{case}/t1.nii,{case}/seg.nii,{group}\n" for case, group in (("a", "P1"), ("b", "p1"))
    )
    (tmp_path / "cases.csv").write_text("image_1,image_0,label,group\n" + rows)
    dataset = find_dataset(tmp_path)
    assert [path.name for path in dataset.cases["b"].images] == ["t1.nii", "t2.nii"]
    assert dataset.groups == {"a": "P1", "b": "P1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label\n,a.png\nx.png,a.png", "(?s)row 2 has no image.*row 3 names 'x.png', which does not exist"),
        ("case,image,label\n1,a.png,a.png\n1,b.png,b.png", "rows 2 and 3 are both the case '1'"),
        ("case,image,label\n../up,a.png,a.png", "needs a plain name"),
        ("image,label,mask\na.png,a.png,a.png", "two columns named label or mask"),
        ("image,label\na.png,b,c.png", "row 2 has more cells"),
        ("image\na.png", "no column named label"),
        ("scan,label\nfirst,a.png", "no column named image"),
        ("image,label\n", "no rows"),
    ],
)
def test_a_wrong_table_names_its_row(tmp_path, text, message):
    (toy.touch(tmp_path, "a.png", "b.png") / "list.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        find_dataset(tmp_path / "list.csv")


@pytest.mark.parametrize("own_folders", [True, False])
def test_one_mask_for_each_organ(command, clean, tmp_path, own_folders):
    data = tmp_path / "data"
    for index, (image, label) in enumerate(CASES):
        case = f"c{index}"
        stores.store(*((data / case, "ct") if own_folders else (data / "images", case)), ".nii.gz", image)
        folder = data / case / "segmentations" if own_folders else data / "labels" / case
        for name, value in (("liver", 1), ("spleen", 2)):
            stores.store(folder, name, ".nii.gz", (label == value) * np.uint8(255))
    np.testing.assert_array_equal(trained(data, tmp_path / "run"), clean[1])
    assert (
        command("predict", tmp_path / "run", data if own_folders else data / "images", "-o", tmp_path / "o").status == 0
    )
    scores = segwright.evaluate(tmp_path / "o", data)
    assert (list(scores["classes"]), list(scores["cases"])) == (["liver", "spleen"], ["c0", "c1", "c2"])
    toy.describe(data, labels={"Spleen": 5})
    assert labels_of(data)[0] == {"Spleen": (5,), "liver": (1,)}


def test_slicers_segments_are_matched_by_name_and_put_back_on_the_image(tmp_path):
    data = stored(tmp_path, ".nrrd", None)
    (data / "labels").mkdir()
    stores.slicer(data / "labels/c0.seg.nrrd", CASES[0][1], {"liver": 1, "spleen": 2})
    stores.slicer(data / "labels/c1.seg.nrrd", (3 - CASES[1][1]) % 3, {"Spleen": 1, "liver": 2})
    corner = stores.LPS @ nib.affines.from_matvec(np.eye(3), [1, 1, 0])
    stores.slicer(data / "labels/c2.seg.nrrd", CASES[2][1][:, 1:, 1:], {"liver": 1, "spleen": 2}, corner)
    classes, labels = labels_of(data)
    assert classes == {"liver": (1,), "spleen": (2,)}
    np.testing.assert_array_equal(labels, [label for _, label in CASES])
    stores.store(tmp_path / "out", "c2", ".nrrd", CASES[2][1])
    assert segwright.evaluate(tmp_path / "out", data)["mean"]["dice"] == 1


def test_a_segment_that_takes_a_declared_class_by_its_value_is_named(tmp_path):
    data = stored(tmp_path, ".nrrd", None)
    (data / "labels").mkdir()
    for index, (_, label) in enumerate(CASES):
        stores.slicer(data / f"labels/c{index}.seg.nrrd", label, {"liver": 1, "tumour": 2})
    toy.describe(data, labels={"liver": 1, "spleen": 2})
    assert any("tumour has the value of spleen" in warning for warning in segwright.check(data)["warnings"])


def test_slicers_public_samples(shared, tmp_path, caplog):
    rows = (
        f"{n},{shared / 'formats'}/nrrd/CTChest4.nrrd,{shared / 'formats'}/nrrd/{n}.seg.nrrd"
        for n in ("Segmentation", "SegmentationOverlapping")
    )
    (tmp_path / "cases.csv").write_text("\n".join(["case,image,label", *rows]))
    assert segwright.check(tmp_path)["summary"]["classes"]["overlapping sphere"]["cases"] == 1
    classes, (plain, layered) = labels_of(tmp_path)
    assert (plain == classes["right lung"]).sum() == 34450
    assert classes["ribs"] == (1,)
    assert 0.9 * 19139 < (layered == classes["overlapping sphere"]).sum() <= 19139
    assert "overlapping sphere overlaps" in caplog.text


def test_channels_on_other_grids_are_resampled_and_the_label_may_follow_either(tmp_path, caplog):
    ramp = np.indices((16, 12, 8)).astype(np.float32)[0]
    coarse = toy.AFFINE @ np.diag([2, 1, 1, 1]) @ nib.affines.from_matvec(np.eye(3), [-1, 0, 0])
    toy.save(tmp_path / "images/a_0000.nii", ramp)
    toy.save(tmp_path / "images/a_0001.nii", 2 * ramp - 2, coarse)
    toy.save(tmp_path / "labels/a.nii", (ramp == 3).astype(np.uint8), coarse)
    dataset = find_dataset(tmp_path)
    image, label = read_case(dataset, "a")
    np.testing.assert_allclose(image.array, [ramp, ramp])
    assert set(np.nonzero(label.array[0])[0]) == {3, 4}
    assert "a_0001.nii is on another grid" in caplog.text
    toy.save(tmp_path / "images/a_0001.nii", ramp, toy.AFFINE + 200 * np.eye(4, k=3))
    with pytest.raises(InputError, match="wholly outside"):
        read_image(dataset.cases["a"].images)


def test_what_carries_no_information_is_dropped_with_a_notice(tmp_path, caplog):
    caplog.set_level("INFO")
    plain, odd = toy.pictures(tmp_path / "plain"), toy.pictures(tmp_path / "odd")
    Image.open(plain / "images/case0.png").convert("LA").save(odd / "images/case0.png")
    (odd / "images/case1.png").unlink()
    pixels = np.array(Image.open(plain / "images/case1.png"), np.float32)
    pixels.flat[pixels.argmin()] = np.nan if (pixels == pixels.min()).sum() > 1 else pixels.min()
    stores.nifti(odd / "images/case1.nii", pixels[None, None], lambda a, _, dtype: nib.Nifti1Image(a, np.eye(4)))
    np.testing.assert_array_equal(trained(odd, tmp_path / "a"), trained(plain, tmp_path / "b"))
    assert all(notice in caplog.text for notice in ("opaque alpha", "fourth axis of length 1", "an axis of length 1"))


def test_accents_stored_apart_are_the_same_name(tmp_path):
    toy.touch(tmp_path, unicodedata.normalize("NFD", "images/é.png"), "labels/é.png", "images/é.czi")
    assert list(find_dataset(tmp_path).cases) == ["é"]


def test_bad_inputs_of_any_kind_cost_only_themselves(command, clean, tmp_path):
    folder = stored(tmp_path, ".nii.gz", None) / "images"
    toy.touch(folder, "empty.nrrd", "zeiss.czi", "junk.dcm", "junk2.h5")
    stores.dicom(folder / "gap", CASES[0][0])
    (folder / "gap" / "IM35").unlink()
    result = command("predict", clean[0], folder, tmp_path / "absent.nii", "-o", tmp_path / "out")
    assert result.status == 2
    assert "6 of 9 cases failed; 3 mask(s) were written" in result.err
    assert all(name in result.err for name in ("empty.nrrd", "zeiss.czi", "junk.dcm", "junk2.h5", "gap", "absent.nii"))
    assert sorted(path.name for path in (tmp_path / "out").glob("*.gz")) == ["c0.nii.gz", "c1.nii.gz", "c2.nii.gz"]


@pytest.mark.parametrize(
    ("scale", "shift", "spacing", "word"),
    [(1, 0, 1, ""), (1.5, -40, 1.3, ""), (100, 0, 1, ""), (1, 1024, 1, ""), (1, 0, 3, "spacing")],
)
def test_an_input_unlike_the_training_data_is_named(clean, caplog, scale, shift, spacing, word):
    image = toy.blobs(SHAPE, 9)[0][None] * scale + shift
    segwright.load(clean[0]).predict(Volume.from_spacing(image, [size * spacing for size in stores.SPACING]))
    assert (word in caplog.text, bool(caplog.text)) == (True, bool(word))


def test_masks_never_go_among_a_data_sets_images(command, clean, tmp_path):
    data = stored(tmp_path, "-dicom")
    assert "taken for an image" in command("predict", clean[0], data / "images/c0", "-o", data / "images").err


def test_evaluation_numbers_named_classes_as_the_model_did(command, tmp_path):
    data = stored(tmp_path / "data", ".nrrd", None)
    (data / "labels").mkdir()
    for index, (_, label) in enumerate(CASES):
        stores.slicer(data / f"labels/c{index}.seg.nrrd", label, {"liver": 1, "spleen": 2})
    trained(data, tmp_path / "run")
    command("predict", tmp_path / "run", data / "images/c0.nrrd", "-o", tmp_path / "out")
    stores.nrrd_file(tmp_path / "out/c0.nrrd", CASES[0][1])
    stores.slicer(tmp_path / "c0.seg.nrrd", (3 - CASES[0][1]) % 3, {"spleen": 1, "liver": 2})
    for predicted, truth in (
        ("out", "c0.seg.nrrd"),
        ("c0.seg.nrrd", "data"),
        ("data/labels/c0.seg.nrrd", "out/c0.nrrd"),
    ):
        assert segwright.evaluate(tmp_path / predicted, tmp_path / truth)["mean"]["dice"] == 1


def test_values_beside_names_that_change_their_values_are_refused(tmp_path):
    data = stored(tmp_path)
    for index, names in enumerate([{"organ": 1, "lesion": 2}, {"organ": 2, "lesion": 1}]):
        (data / f"labels/c{index}.nii.gz").unlink()
        stores.slicer(data / f"labels/c{index}.seg.nrrd", CASES[index][1], names)
    with pytest.raises(InputError, match=r"c2\.nii\.gz.*which value is organ, lesion"):
        find_dataset(data)
    toy.describe(data, labels={"organ": 1, "lesion": 2})
    assert len(find_dataset(data).cases) == 3


def test_trusting_the_grid_leaves_sound_headers_alone(tmp_path):
    image, label = (array.T for array in CASES[0])
    flipped = toy.AFFINE @ nib.affines.from_matvec(np.diag([-1, 1, 1]), [len(image) - 1, 0, 0])
    toy.save(tmp_path / "images/a_0000.nii", image)
    toy.save(tmp_path / "images/a_0001.nii", image[::-1], flipped)
    toy.save(tmp_path / "labels/a.nii", label[::-1], flipped)
    dataset = find_dataset(tmp_path)
    volumes = read_case(dataset, "a", trust_grid=True)
    np.testing.assert_array_equal(np.concatenate([volume.array for volume in volumes]), [image, image, label])


def test_a_folder_round_each_file_and_a_table_beside_the_folders(tmp_path):
    toy.touch(tmp_path, "images/a/ct.nii", "masks/a/a.nii", "images/b/ct.nii", "masks/b/seg.nii", "v2/a.nii")
    assert [case.label.name for case in find_dataset(tmp_path).cases.values()] == ["a.nii", "seg.nii"]
    (tmp_path / "cases.csv").write_text("image,label\na,benign\nb,malignant\n")
    assert len(find_dataset(tmp_path).cases) == 2
    (tmp_path / "cases.csv").write_text("image,label\nimages/a/ct.nii,v2/a.nii\n")
    assert [case.label.parent.name for case in find_dataset(tmp_path).cases.values()] == ["v2"]


def test_slices_that_would_be_paired_wrongly_are_refused(tmp_path):
    data = stored(tmp_path, "-slices", "-slices")
    (data / "images/c1/slice2.png").unlink()
    (data / "labels/c1/slice9.png").unlink()
    (fault,) = segwright.check(data)["faults"]
    assert "see 2, 9" in fault
