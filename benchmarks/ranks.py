"""Four methods together for 300 steps on the hippocampus set, on one rank and on two."""

import json
import sys

from data import public_set
from measuring import SEGWRIGHT, parser, run, verdict, workplace

LEAST_DICE, MOST_APART = 0.8, 0.01
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "-m", "segwright")

if __name__ == "__main__":
    given, scores = parser(__doc__).parse_args(), []
    job = (
        "train",
        public_set("hippocampus"),
        "--steps",
        300,
        "--with",
        "mixup,swa,plateau,deep-supervision",
    )
    with workplace(given.keep) as root:
        for name, start in (("one", SEGWRIGHT), ("two", TORCHRUN)):
            ran = run(*start, *job, "-o", root / name, "--device", "cpu")
            found = json.loads((root / name / "validation.json").read_text())
            scores.append(found["mean"]["dice"])
            rank = found["confidence_correlation"]
            print(f"On {name}: Dice {scores[-1]:.4f}; confidence's rank correlation {rank:.2f}; {ran}")
    sys.exit(
        not verdict("above 0.8, and within 0.01", min(scores) > LEAST_DICE and max(scores) - min(scores) < MOST_APART)
    )
