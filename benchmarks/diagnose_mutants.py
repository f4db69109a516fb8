"""How many faulty mutants `rotary.diagnose` and `fp8.diagnose` pass, and how many alarms are false.

Right RoPEs and quantizers are mutated by machine, one change at a time. A large independent test
says which mutants are faulty. An argument limits each checker to a seeded sample of that many.
"""

import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/topics/mutation"))

import quantizer_subjects
import rope_subjects
from python_mutants import census

warnings.simplefilter("ignore")  # the mutants' own
sample = int(sys.argv[1]) if len(sys.argv) > 1 else None
for checker, subjects in [("rotary.diagnose", rope_subjects), ("fp8.diagnose", quantizer_subjects)]:
    outcomes = census(subjects, sample)
    faulty, harmless = (
        sum(len(names) for (truth, _), names in outcomes.items() if truth == wanted)
        for wanted in ("faulty", "harmless")
    )
    passed, alarms = outcomes["faulty", "passed"], outcomes["harmless", "flagged"]
    is_met = faulty >= 300 and len(passed) <= faulty / 100 and not alarms
    print(
        f"{checker}: {len(passed)} of {faulty} faulty mutants pass, and "
        f"{len(outcomes['faulty', 'unsupported'])} are unsupported; {len(alarms)} of {harmless} "
        f"harmless ones raise an alarm. Left out: {len(outcomes['broken', None])} that never run, "
        f"{len(outcomes['borderline', None])} borderline.\n"
        f"  target at least 300 faulty, at most 1% pass, no alarm: {'met' if is_met else 'MISSED'}"
    )
    for kind, names in (("passes", passed), ("alarm", alarms)):
        for name in names:
            print(f"  {kind}: {name}", flush=True)
