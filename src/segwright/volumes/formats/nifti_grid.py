"""A NIfTI header's geometry, which it may state three times over: in the sform, in the qform and in pixdim."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from segwright.errors import format_shape
from segwright.volumes.base import Unit, is_invertible
from segwright.volumes.box import Array
from segwright.volumes.formats.scales import MM
from segwright.volumes.orientation import affine_from_steps

_UNIT_BY_CODE = {1: "m", 3: "um"}  # millimetres and "unknown" are both read as mm
_SUBJECT_SPACES = (1, 2)  # the scanner's, or aligned to another scan; an affine to a template scales on purpose
_SAME_SIZE = 0.02


@dataclass(frozen=True)
class NiftiGrid:
    """The affine that a header is read with."""

    affine: Array
    unit: Unit = "mm"
    other_affines: tuple[Array, ...] = ()
    """The affines that other programs may read, and so write into the image's label. The first is nibabel's."""
    warning: str = ""
    """How the header contradicts itself, and what was taken."""

    @property
    def former_affine(self) -> Array | None:
        """The affine in mm by version 1 of `Reading`, which is nibabel's, where that is another."""
        stated = self.other_affines[0] if self.other_affines else self.affine
        is_same = self.unit == "mm" and np.array_equal(stated, self.affine)
        return None if is_same or not is_invertible(stated) else stated


def read_grid(header: Any, affine: Array, stored_sizes: Array) -> NiftiGrid:
    """Return the grid of a NIfTI or Analyze header. `affine` is nibabel's, and `stored_sizes` the file's pixdim."""
    is_long = np.array([*header.get_data_shape(), 1, 1][:3]) > 1
    scale = np.diag([*[mm_per_unit(header)] * 3, 1])
    affine = scale @ affine
    sizes = np.abs(stored_sizes[1:4].astype(float)) * mm_per_unit(header)
    has_sizes = bool((np.isfinite(sizes) & (sizes > 0))[is_long].all())
    qform = _qform(header)
    forms = (affine,) if qform is None else (affine, scale @ qform)
    if header.get("sform_code", 0):
        if not is_long[2] and not affine[:3, 2].any():
            affine = affine_from_steps(affine[:3, :2], affine[:3, 3])
        if is_invertible(affine):
            return _sform_grid(header, affine, forms, sizes if has_sizes else np.full(3, mm_per_unit(header)), is_long)
        affine = scale @ (header.get_base_affine() if qform is None else qform)
    if has_sizes:
        return NiftiGrid(affine)
    in_voxels = affine / [*np.linalg.norm(affine[:3, :3], axis=0), 1]
    warning = f"its pixdim is {format_shape(sizes.tolist())}, so it is read with no voxel size"
    return NiftiGrid(in_voxels, "voxel", forms, warning if sizes.any() else "")


def is_placed(header: Any) -> bool:
    """Return whether the header states a position and an orientation."""
    if "sform_code" not in header:
        return False
    return bool(header["qform_code"] or (header["sform_code"] and header.get_sform()[:3, :2].any()))


def mm_per_unit(header: Any) -> float:
    """Return the length of the header's spatial unit in mm."""
    if "xyzt_units" in header:
        return MM[_UNIT_BY_CODE.get(int(header["xyzt_units"]) % 8, "mm")]
    unit = header["vox_units"].item().strip(b" .\0").lower()
    return MM[unit.decode()] if unit in (b"m", b"cm", b"um") else 1.0


def _sform_grid(header: Any, sform: Array, forms: tuple[Array, ...], sizes: Array, is_long: Array) -> NiftiGrid:
    """Return the sform's grid, unless it was left at unit scale beside a real voxel size."""
    steps = np.linalg.norm(sform[:3, :3], axis=0)
    unit = mm_per_unit(header)
    sizes = np.where(is_long, sizes, steps)
    agree = np.allclose(steps, sizes, rtol=_SAME_SIZE, atol=0)
    if agree or header["sform_code"] not in _SUBJECT_SPACES or np.allclose(sizes[is_long] / unit, 1):
        return NiftiGrid(sform, other_affines=forms)
    stated = (
        f"its sform has voxels of {format_shape(steps.tolist())} mm, but its pixdim {format_shape(sizes.tolist())} mm"
    )
    if not np.allclose(steps / unit, 1, atol=1e-4):
        return NiftiGrid(sform, other_affines=forms, warning=f"{stated}. The sform is taken")
    affine = forms[1] if len(forms) > 1 else sform * [*sizes / steps, 1]
    return NiftiGrid(affine, other_affines=forms, warning=f"{stated}. As the sform seems unset, pixdim is taken")


def _qform(header: Any) -> Array | None:
    if not header.get("qform_code", 0):
        return None
    try:
        qform = header.get_qform()
    except ValueError:  # its quaternion is no rotation, which does no harm beside an sform
        return None
    return qform if is_invertible(qform) else None
