import segwright
from segwright.planning import checksums
from segwright.storage import digests


def test_an_input_is_hashed_once(toy_run, toy_data, tmp_path, monkeypatch):
    image = toy_data / "images" / "case0.nii.gz"
    hashed = []
    file_digest = digests.file_digest
    for module in (checksums, digests):
        monkeypatch.setattr(module, "file_digest", lambda file: hashed.append(file) or file_digest(file))
    segwright.predict(toy_run, image, tmp_path / "out", tta="none", quiet=True)
    assert hashed.count(image) == 1
