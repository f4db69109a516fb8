"""What tests the product itself on a GPU: its simulator, its FP8 casts and its clock.

The hardware bundle runs this: `python -m explore.hardware FILE --also on_device`.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import agreement
import allreduce_on_device
import fp8_on_device
import gpu_speed
import matrix_probes
import numpy as np
from instruction_probes import probes
from specimens import SPECIMENS

from explore import host
from explore.cuda import launcher, nvrtc
from explore.results import Case

EXPLAINED = {
    ("cuda/racecheck", "named_barrier, faulty"): (
        "It is real: an H100 gives wrong values, and racecheck sees it if the write is delayed."
    ),
}


def checks(kernels=None):
    yield from fp8_on_device.checks()
    yield from gpu_speed.checks()
    yield from allreduce_on_device.checks(kernels)
    yield from simulator()


def simulator():
    if why := nvrtc.absent():
        yield Case("cuda/same_values", {}, "cupy:cuda").skipped(why)
        return
    yield from instructions()
    subjects = []
    for specimen in SPECIMENS:
        try:
            subjects.append(subject(specimen))
        except Exception as error:
            case = {"kernel": specimen.name}
            yield Case("cuda/same_values", case, "nvrtc").failed(error)
    for result in agreement.compare_all("cuda", subjects):
        why = EXPLAINED.get((result.check, result.case["kernel"]))
        if why and result.detail.startswith("Only the simulator"):
            result = replace(result, verdict="measured", detail=f"{result.detail}. {why}")
        yield result


def subject(specimen):
    constants = dict(specimen.options)
    shape = [
        constants.pop(key, 0 if key == "shared" else None) for key in ("grid", "block", "shared")
    ]
    call = launcher.prepare(specimen.kernel(), specimen.arguments(), *shape, constants)
    twins = [each for each in SPECIMENS if each.name.split(",")[0] == specimen.name.split(",")[0]]
    strays = [each for each in twins if each.hazards & {"bounds", "alignment"}]
    # A stray access or a bad mask ends the launch, so the other tools would have nothing to watch.
    tools = [] if specimen in strays else ["racecheck", "synccheck"]
    if "mask" in specimen.hazards:
        tools.remove("racecheck")
    if strays:
        tools.append("memcheck")
    return agreement.Subject({"kernel": specimen.name}, call, specimen.tolerance, tools)


def instructions():
    case = Case("cuda/instruction", {}, "cupy:cuda")
    if why := host.obstacle("cuda", "cupy"):
        return [case.skipped(why)]
    with ThreadPoolExecutor(4) as pool:  # the driver compiles one while the simulator runs another
        every = [*probes(), *matrix_probes.probes()]
        return list(pool.map(lambda probe: instruction(case, probe), every))


def instruction(case, probe):
    case = case.having(form=f"{probe.opcode} {probe.fixed}".strip())
    inputs = probe.inputs()
    try:
        ours, theirs = probe.run(inputs, "cpu"), probe.run(inputs, "cuda")
    except Exception as error:
        return case.failed(error)
    ran = case.ran_on("accelerator")
    differing = np.flatnonzero(probe.mismatches(ours, theirs))
    if not differing.size:
        return ran.result("pass", "within its stated error" if probe.bound else "bit for bit")
    examples = [
        "{} gives {}, and on the GPU {}".format(
            *(" ".join(map(hex, rows[:, thread])) for rows in (inputs, ours, theirs))
        )
        for thread in differing[:: 1 + len(differing) // 24]
    ]
    detail = f"{len(differing)} of {ours.shape[1]} differ: {examples[0]}"
    return ran.result("wrong", detail, artifacts={"inputs": "\n".join(examples)})
