"""What each verdict and evidence label means, and the one colour that a verdict has everywhere."""

from dataclasses import dataclass

from explore.results.model import Evidence, Verdict


@dataclass(frozen=True)
class Look:
    meaning: str
    fill: str
    ink: str


# Hues from the Okabe-Ito palette, which stay apart under the common kinds of colour blindness.
VERDICT_LOOKS: dict[Verdict, Look] = {
    "wrong": Look("differs from a stated expectation", "#b84a00", "#ffffff"),
    "hazard": Look("a race or the like, whatever the values", "#e69f00", "#1b1f24"),
    "crash": Look("the process died", "#1b1f24", "#ffffff"),
    "timeout": Look("stopped at its time limit", "#f0e442", "#1b1f24"),
    "error": Look("raised an exception", "#cc79a7", "#1b1f24"),
    "unsupported": Look("this toolchain lacks the feature (n/a in a matrix)", "#c4c9cf", "#1b1f24"),
    "skipped": Look("not tried", "#e9ebee", "#454c54"),
    "measured": Look("a figure with no expectation", "#cdeee3", "#00523c"),
    "pass": Look("meets its expectation", "#d3e8f7", "#004a75"),
}

EVIDENCE_MEANINGS: dict[Evidence, str] = {
    "accelerator": "ran on the accelerator",
    "cpu": "real code ran on the CPU",
    "simulated": "a model of the device ran it",
    "compiled": "the real compiler ran, and nothing executed",
    "none": "nothing ran, or nothing showed where",
}
