"""--memory at the least that it names: the peak stays under it, and the mask is the same.

    python benchmarks/memory.py

It takes about three minutes. The exit status is 1 if a limit is passed or a mask differs.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from data import nnunet_model
from measuring import SEGWRIGHT, parser, run, verdict, workplace
from prediction import write_inputs

import segwright
from segwright.inference.memory import parse_size


def measure(name: str, model: Path, inputs: Path, work: Path) -> bool:
    command = (*SEGWRIGHT, "predict", model, inputs, "--device", "cpu", "-o")
    refusal = subprocess.run([*command, work / "refused", "--memory", "1MB"], capture_output=True, text=True).stderr
    least = re.search(r"The least that would do is (\w+)", refusal)[1]
    free, limited = run(*command, work / "free"), run(*command, work / "limited", "--memory", least)
    print(f"{name}: no limit {free}; --memory {least} {limited}")
    masks = [segwright.read(work / out / "ct.nii.gz").array for out in ("free", "limited")]
    return verdict(
        "under the limit, the same mask", limited.peak_bytes <= parse_size(least) and (masks[0] == masks[1]).all()
    )


def main() -> None:
    given = parser(__doc__).parse_args()
    with workplace(given.keep) as root:
        model, folds = nnunet_model("abdomen"), root / "three-folds"
        write_inputs("abdomen", root / "inputs")
        for fold in range(3):
            shutil.copytree(model / "fold_all", folds / f"fold_{fold}")
        for path in model.glob("*.json"):
            shutil.copy(path, folds)
        trials = {"62 classes at 1.5 mm": model, "the same, three folds": folds}
        met = [measure(name, folder, root / "inputs", root / name) for name, folder in trials.items()]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
