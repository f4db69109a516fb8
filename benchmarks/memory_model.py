"""The simulator's races beside those of the reference checker, on random programs."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "cuda"))
import reference_races

PROGRAMS = int(sys.argv[1]) if sys.argv[1:] else 20_000
disagreements, racy = reference_races.compare(range(PROGRAMS))
print(f"{PROGRAMS:,} programs, of which {racy:,} race: {len(disagreements)} disagreements")
if disagreements:
    sys.exit(f"The first are the seeds {disagreements[:10]}.")
