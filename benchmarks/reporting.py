"""What reporting costs in a five-minute run, and the size of the page for 1,000 cases.

Two runs differ by more than the cost, so each part is timed where it runs: the history, pictures, TensorBoard with its
writer's thread, the progress lines, the diagnosis, the overlay and the page.
"""

import shutil
import sys
import time
from collections import Counter
from pathlib import Path

from data import public_set
from measuring import parser, verdict, workplace

import segwright
from segwright.evaluation.mask_evaluator import MaskEvaluator
from segwright.reports import history, patch_pictures, progress, tensorboard_writer
from segwright.runs import final_scores, images
from segwright.training import diagnosis

MOST_SHARE, MOST_BYTES, CASES = 0.03, 10e6, 1000
spent: Counter[str] = Counter()


def timed(owner: object, attribute: str, part: str) -> None:
    work = getattr(owner, attribute)

    def wrapped(*arguments, **options):
        began = time.perf_counter()
        try:
            return work(*arguments, **options)
        finally:
            spent[part] += time.perf_counter() - began

    setattr(owner, attribute, wrapped)


def cost(data: Path, run: Path, seconds: int) -> bool:
    began = time.perf_counter()
    from tensorboard.summary.writer.record_writer import RecordWriter

    spent["TensorBoard"] = time.perf_counter() - began
    timed(RecordWriter, "write", "TensorBoard")
    for plugin in (
        tensorboard_writer.TensorBoard,
        history.History,
        patch_pictures.Pictures,
        progress.ProgressBar,
        diagnosis.Diagnosis,
    ):
        for hook in ("before_step", "after_step"):
            timed(plugin, hook, plugin.__name__)
    for owner, name in (
        (images, "report_finished"),
        (final_scores, "save_picture"),
        (MaskEvaluator, "draw"),
        (final_scores, "write_cases"),
    ):
        timed(owner, name, "Page")
    began = time.monotonic()
    segwright.train(data, run, time=seconds, device="cpu")
    took, total = time.monotonic() - began, spent.total()
    print(", ".join(f"{part} {value:.2f} s" for part, value in spent.items()))
    print(f"Reporting: {total:.1f} s, {total / seconds:.1%}. The run took {took:.1f} s.")
    return verdict("under 3%, and inside the budget", total < MOST_SHARE * seconds and took <= seconds)


def size(data: Path, run: Path, work: Path) -> bool:
    """The run's validation cases, over and over."""
    masks = sorted((run / "validation").glob("*.nii.gz"))
    for index in range(CASES):
        mask = masks[index % len(masks)]
        for name, source in (
            ("masks", mask),
            ("labels", data / "labelsTr" / mask.name),
            ("images", data / "imagesTr" / mask.name),
        ):
            (work / name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, work / name / f"{index}_{mask.name}")
    segwright.evaluate(work / "masks", work / "labels", report=work / "report.html")
    found = (work / "report.html").stat().st_size
    print(f"The page for {CASES} cases: {found / 1e6:.2f} MB.")
    return verdict("under 10 MB", found < MOST_BYTES)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--seconds", type=int, default=300)
    given = options.parse_args()
    hippocampus = public_set("hippocampus")
    with workplace(given.keep) as root:
        met = [cost(hippocampus, root / "run", given.seconds), size(hippocampus, root / "run", root / "many")]
    sys.exit(not all(met))
