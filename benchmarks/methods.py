"""Each method against the default, at equal time, on the hippocampus set's fold 0."""

from data import public_set
from measuring import SEGWRIGHT, parser, run, workplace
from training_runs import log_of

import segwright
from segwright.runs.run_folder import RunFolder

TRIALS = {
    "default": [],
    "default, another seed": ["--seed", 1],
    **{name: ["--with", name] for name in ("deep-supervision", "auxiliary-outputs", "mixup", "cutmix")},
    **{name: ["--with", name] for name in ("plateau", "early-stopping", "swa", "ema")},
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--seconds", type=int, default=45)
    given = options.parse_args()
    data = public_set("hippocampus")
    with workplace(given.keep) as root:
        for index, (name, flags) in enumerate(TRIALS.items()):
            folder = RunFolder(root / str(index))
            run(*SEGWRIGHT, "train", data, "-o", folder.root, "--time", f"{given.seconds}s", *flags)
            model = segwright.load(folder.root)
            for case in folder.read_record().validation:  # all of them, and all alike
                model.predict(data / "imagesTr" / f"{case}.nii.gz", tta="none").save(
                    folder.root / "masks" / f"{case}.nii.gz"
                )
            dice, plan = segwright.evaluate(folder.root / "masks", data)["mean"]["dice"], folder.read_record().plan
            print(f"{name}: Dice {dice:.4f}, {log_of(folder.root)[-1]['step']} steps, patch {plan.patch}", flush=True)
