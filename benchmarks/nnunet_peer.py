"""Plans, preprocesses and trains with nnU-Net itself, for a time. The benchmarks run this in the peers' environment.

Its trainer, loader and augmentation are untouched. Only its poly schedule follows the clock, and it does not validate.
The last line printed is JSON: the model's folder, the steps made, and the patches a second after the first steps.
"""

import argparse
import json
import os
import shutil
import time
from pathlib import Path

DATASET = "Dataset900_Benchmark"


def main() -> None:
    began, options = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    options.add_argument("work", type=Path, help=f"holds raw/{DATASET}")
    options.add_argument("--seconds", type=float, required=True)
    options.add_argument("--from-first-step", action="store_true", help="leave planning and start-up off the clock")
    options.add_argument("--device", default="cpu")
    given = options.parse_args()
    for variable, folder in (
        ("nnUNet_raw", "raw"),
        ("nnUNet_preprocessed", "preprocessed"),
        ("nnUNet_results", "results"),
    ):
        os.environ[variable] = str(given.work / folder)
    if given.device == "cpu":
        os.environ["nnUNet_n_proc_DA"] = "1"  # noqa: SIM112 (nnU-Net's own spelling)

    import torch
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.run.run_training import get_trainer_from_args

    api.extract_fingerprints([900], num_processes=2)
    api.preprocess([900], api.plan_experiments([900]), ("3d_fullres",), (2,))
    torch.set_num_threads(os.cpu_count() if given.device == "cpu" else 1)
    torch.backends.cudnn.benchmark = True
    trainer = get_trainer_from_args(DATASET, "3d_fullres", 0, device=torch.device(given.device))
    trainer.on_train_start()
    trainer.network.train()
    trainer.train_step(next(trainer.dataloader_train))
    ends = [time.monotonic()]
    deadline = (ends[0] if given.from_first_step else began) + given.seconds
    while ends[-1] < deadline:
        trainer.optimizer.param_groups[0]["lr"] = (
            trainer.initial_lr * ((deadline - ends[-1]) / (deadline - ends[0])) ** 0.9
        )
        trainer.train_step(next(trainer.dataloader_train))
        ends.append(time.monotonic())
    trainer.on_train_end()
    shutil.rmtree(given.work / "preprocessed")
    steady = ends[len(ends) // 2 :]
    rate = trainer.batch_size * (len(steady) - 1) / max(steady[-1] - steady[0], 1e-9)
    print(json.dumps({"model": trainer.output_folder_base, "steps": len(ends), "patches_a_second": rate}))


if __name__ == "__main__":
    main()
