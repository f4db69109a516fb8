"""A seeded sample of what benchmarks/diagnose_mutants.py runs in full."""

import pytest
import quantizer_subjects
import rope_subjects
from python_mutants import census


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("subjects", [rope_subjects, quantizer_subjects])
def test_no_faulty_mutant_passes_and_no_harmless_one_is_flagged(subjects):
    outcomes = census(subjects, sample=20)
    assert len(outcomes["faulty", "flagged"]) >= 5 and outcomes["harmless", "passed"]
    assert outcomes["faulty", "passed"] == outcomes["harmless", "flagged"] == []
