import argparse
import logging
from collections import Counter

from tests.simulation.group_rewards import GroupRewards
from tests.simulation.taking_back import TakingBack
from tests.simulation.world import simulate

parser = argparse.ArgumentParser()
parser.add_argument("seeds", type=int)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--taking-back", action="store_true", help="runs with a retraction and an erasure")
parser.add_argument("--group-rewards", action="store_true", help="runs with a group reward")
arguments = parser.parse_args()
kind = TakingBack if arguments.taking_back else GroupRewards if arguments.group_rewards else None
logging.basicConfig(level=logging.INFO if arguments.seeds == 1 else logging.ERROR)
faults, failed = Counter(), []
for seed in range(arguments.first, arguments.first + arguments.seeds):
    try:
        faults += simulate(seed, kind).struck
    except Exception:
        logging.exception("Seed %d failed.", seed)
        failed.append(seed)
if failed:
    raise SystemExit(f"{len(failed)} of {arguments.seeds} seeds failed: {failed}")
print(f"{arguments.seeds} seeds passed, through {dict(faults.most_common())}")
