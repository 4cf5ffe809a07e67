"""Writes a (z, y, x) array in each format, with libraries other than those that read it where there are any."""

import h5py
import nibabel as nib
import nrrd
import numpy as np
import pydicom
import SimpleITK as sitk
import tifffile
import zarr
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset

SPACING = (2.0, 0.5, 0.75)
"""(z, y, x), in mm."""
RAS = np.array([[0.75, 0, 0, -9], [0, 0.5, 0, 4], [0, 0, 2.0, 11], [0, 0, 0, 1]])
LPS = np.diag([-1, -1, 1, 1]) @ RAS
CT = "1.2.840.10008.5.1.4.1.1.2"


def dicom_file(path, pixels, kind=CT, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    file.SOPClassUID, file.SOPInstanceUID = kind, pydicom.uid.generate_uid(entropy_srcs=[str(path)])
    if pixels is not None:
        file.set_pixel_data(
            np.ascontiguousarray(pixels), "MONOCHROME2", 8 * pixels.itemsize, generate_instance_uid=False
        )
    file.update(fields)
    file.save_as(path, enforce_file_format=True)
    return path


def dicom(path, array, series="1.2.3", names="IM{}", shift=(0, 0, 0)):
    for index, pixels in enumerate(array):
        dicom_file(
            path / names.format(index * 7 % 101),
            pixels.astype(np.int16),
            SeriesInstanceUID=series,
            ImagePositionPatient=((LPS @ [0, 0, index, 1])[:3] + index * np.array(shift)).tolist(),
            ImageOrientationPatient=[-1, 0, 0, 0, -1, 0],
            PixelSpacing=list(SPACING[1:]),
        )


def nifti(path, array, kind=nib.Nifti1Image):
    nib.save(kind(array.T, RAS, dtype=array.dtype), path)


def nrrd_file(path, array, affine=LPS, **fields):
    geometry = {"space": "left-posterior-superior", "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    nrrd.write(str(path), array.T, geometry | fields)


def slicer(path, array, names, affine=LPS):
    """`names` gives the value of each segment."""
    fields = {}
    for index, (name, value) in enumerate(names.items()):
        fields |= {f"Segment{index}_Name": name, f"Segment{index}_LabelValue": value, f"Segment{index}_Layer": 0}
    nrrd_file(path, array, affine, **fields)


def metaimage(path, array):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(SPACING[::-1])
    image.SetOrigin(LPS[:3, 3].tolist())
    image.SetDirection([-1, 0, 0, 0, -1, 0, 0, 0, 1])
    sitk.WriteImage(image, path)


def tiff(path, array):
    sizes = {f"PhysicalSize{axis}": size * 1e3 for axis, size in zip("ZYX", SPACING, strict=True)}
    tifffile.imwrite(path, array, ome=True, photometric="minisblack", metadata={"axes": "ZYX", **sizes})


def slices(path, array):
    path.mkdir(parents=True)
    for index, pixels in enumerate(array):
        Image.fromarray(pixels.astype(np.uint8)).save(path / f"slice{index + 1}.png")


def hdf5(path, array, name="raw"):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=array).attrs["element_size_um"] = np.array(SPACING) * 1e3


def ome_zarr(path, array, axes="tczyx", zarr_format=2):
    scale = [dict(zip("zyx", SPACING, strict=True)).get(axis, 1.0) for axis in axes]
    kinds = {"t": {"type": "time"}, "c": {"type": "channel"}}
    transforms = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": scale}]
    image = {
        "axes": [{"name": axis} | kinds.get(axis, {"type": "space", "unit": "millimeter"}) for axis in axes],
        "datasets": [{"path": "s0", "coordinateTransformations": transforms}],
    }
    attributes = {"multiscales": [image]} if zarr_format == 2 else {"ome": {"version": "0.5", "multiscales": [image]}}
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    group.create_array("s0", data=array[None, None].transpose(["tczyx".index(axis) for axis in axes]))


WRITERS = {
    ".nii.gz": nifti,
    ".hdr": lambda path, array: nifti(path, array, nib.Nifti1Pair),
    ".nrrd": nrrd_file,
    ".nhdr": nrrd_file,
    ".mha": metaimage,
    ".mhd": metaimage,
    "-dicom": dicom,
    ".ome.tif": tiff,
    "-slices": slices,
    ".h5": hdf5,
    ".ome.zarr": ome_zarr,
}


def store(folder, name, kind, array):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / (name + kind * kind.startswith("."))
    WRITERS[kind](path, array)
    return path
