"""What declaring the drawn organs gains on OpenKBP, over taking undrawn ones for background.

The cases with all seven organs are held out, so every training label leaves some out.
"""

import json
import sys

from data import public_set
from measuring import SEGWRIGHT, parser, run, verdict, workplace

import segwright

TARGET = 0.03

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--seconds", type=int, default=600)
    given = options.parse_args()
    source = public_set("ct-openkbp")
    drawn = json.loads((source / "annotated.json").read_text())
    whole = [case for case, organs in drawn.items() if len(organs) == max(map(len, drawn.values()))]
    scores = {}
    with workplace(given.keep) as root:
        (data := root / "data").mkdir()
        for name in ("images", "labels", "dataset.json", "annotated.json"):
            (data / name).symlink_to(source / name)
        (data / "splits_final.json").write_text(json.dumps([{"train": sorted({*drawn} - {*whole}), "val": whole}]))
        for declared in (True, False):
            folder = root / f"declared-{declared}"
            ran = run(
                *SEGWRIGHT,
                "train",
                data,
                "-o",
                folder,
                "--time",
                f"{given.seconds}s",
                "--set",
                f"partial_labels={declared}",
            )
            if len(list((masks := folder / "validation").glob("*.nii.gz"))) < len(whole):
                run(
                    *SEGWRIGHT,
                    "predict",
                    folder,
                    *(data / "images" / f"{c}.nii.gz" for c in whole),
                    "-o",
                    masks := folder / "all",
                )
            found = segwright.evaluate(masks, data)
            scores[declared] = found["mean"]["dice"]
            each = ", ".join(f"{name} {row['dice']:.3f}" for name, row in found["classes"].items())
            print(f"Declared {declared}: {scores[declared]:.4f} ({each}); {ran}", flush=True)
    sys.exit(
        not verdict(f"a gain of {TARGET} ({scores[True] - scores[False]:+.4f})", scores[True] - scores[False] >= TARGET)
    )
