"""Every faulty kernel shows its hazard, and every right one gives right values and no alarm."""

import pytest
from specimens import SPECIMENS

pytestmark = [pytest.mark.needs("nvidia.cuda_cccl"), pytest.mark.needs("triton")]


@pytest.mark.parametrize("specimen", SPECIMENS, ids=lambda specimen: specimen.name)
def test_a_specimen_gets_its_verdicts(specimen):
    values, hazards = specimen.check()
    assert {hazard.kind for hazard in specimen.launch()[0].hazards} == specimen.hazards
    assert hazards.verdict == ("hazard" if specimen.hazards else "pass"), hazards.detail
    assert specimen.values in (None, values.verdict), values.detail
    assert {values.evidence, hazards.evidence} == {"simulated"}
