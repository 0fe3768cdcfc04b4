"""Time the training step of examples/train_gpt.py beside the same step under jax.jit.

Float32 products use TF32 on both sides. The last losses include dropout, which each draws its way.
"""

import argparse
import os
import sys
import time
from collections import defaultdict

from benchmarks.results import ratio, row
from examples.train_gpt import Config
from refuse.explain.profile import Profile

CONFIGS = {
    "small": Config(layers=1, width=16, heads=2, context=8, batch=2),
    "default": Config(),
    "medium": Config(layers=4, width=256, heads=4, context=256, batch=32),
    "large": Config(layers=4, width=768, heads=12, context=1024, batch=8, bf16=True),
}
SLOWEST = 12


def print_profile(profile: Profile) -> None:
    """The launches of one name that move as many bytes share a line."""
    alike = defaultdict(list)
    for kernel in profile.kernels:
        alike[kernel.name, kernel.bytes_moved].append((kernel.seconds or 0) * 1e6)
    total = sum(map(sum, alike.values()))
    print(f"  {len(profile.kernels)} launches, which take {total:,.0f} us when run one by one")
    for (name, nbytes), times in sorted(alike.items(), key=lambda x: -sum(x[1]))[:SLOWEST]:
        print(f"  {sum(times):10,.1f} us in {len(times):2} of {nbytes / 1e6:7.1f} MB  {name}")


def run(name: str, options: argparse.Namespace) -> bool:
    """Print a size's line, and return whether the two agree."""
    from benchmarks.gpt import contest  # late, as JAX must first be told its platform

    config, start = CONFIGS[name], time.perf_counter()
    ours, theirs = contest.trainers_for(config, options.device)
    set_up = time.perf_counter() - start
    found = contest.differences(ours.first_loss_and_gradients(), theirs.first_loss_and_gradients())
    where, difference = max(found.items(), key=lambda x: x[1])
    if difference > (contest.BF16_TOLERANCE if config.bf16 else contest.TF32_TOLERANCE):
        print(f"FAILED {name}: {where} differs by {difference:.2g} of its norm", flush=True)
        return False

    our_time, their_time = contest.seconds_per_step([ours, theirs], options.steps)
    times = our_time * 1e3, their_time * 1e3, ratio(their_time / our_time)
    checks = f"{difference:.1e}", ours.train(1), theirs.train(1)
    print(row(name, *times, *checks, f"{set_up:.0f} s", digits=3), flush=True)
    if options.profile:
        print_profile(ours.profile())
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpt", description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=CONFIGS, default=list(CONFIGS)[1:])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=30, help="in each round of timing")
    parser.add_argument("--profile", action="store_true", help="list refuse's slowest kernels")
    options = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = options.device
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    titles = "refuse", "jax", "vs jax", "differ by", "our loss", "its loss", "set-up"
    print(row("milliseconds per step", *titles), flush=True)
    agreements = [run(name, options) for name in options.sizes]
    return int(not all(agreements))


if __name__ == "__main__":
    sys.exit(main())
