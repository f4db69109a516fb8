"""`pytest --simulate-gpu`: `cuda.capture` around a test suite. Without it, this imports nothing."""

import contextlib
import functools
from collections.abc import Generator
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("explore")
    about = "run GPU kernels on a simulated H100; a race or an overrun fails its test"
    group.addoption("--simulate-gpu", action="store_true", help=about)
    about = "how many of an autotuner's configurations to check (default: %(default)s)"
    group.addoption("--simulate-gpu-configs", type=int, default=8, metavar="N", help=about)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This early, because a conftest.py may import a library that asks for the GPU."""
    if early_config.known_args_namespace.simulate_gpu:
        early_config.pluginmanager.register(_Simulation(early_config))


class _Simulation:
    def __init__(self, config: pytest.Config) -> None:
        from explore import cuda
        from explore.errors import InputError

        most = config.known_args_namespace.simulate_gpu_configs
        self.capture = functools.partial(cuda.capture, max_configs=most)
        self.kernels: dict[str, set[str]] = {}  # by verdict
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        try:
            self.session = stack.enter_context(self.capture())
        except InputError as error:
            raise pytest.UsageError(str(error)) from None

    def pytest_collection_finish(self) -> None:
        if findings := _findings(self.session.results):
            pytest.exit(f"While the tests were imported:\n{findings}", pytest.ExitCode.TESTS_FAILED)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        with self.capture() as captured:
            try:
                return (yield)
            finally:
                results = captured.results
                seen = {(result.verdict, result.case["kernel"]) for result in results}
                item.user_properties += [(f"simulated {v}", kernel) for v, kernel in sorted(seen)]
                if findings := _findings(results):
                    pytest.fail(findings, pytrace=False)

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A report also comes back from a worker of pytest-xdist, where the results do not."""
        for name, kernel in report.user_properties:
            if name.startswith("simulated "):
                self.kernels.setdefault(name.split()[1], set()).add(str(kernel))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("kernels on the simulated H100")
        failed = set().union(*(names for v, names in self.kernels.items() if v != "pass"))
        for verdict, names in sorted(self.kernels.items()):
            if names := names - failed if verdict == "pass" else names:
                terminalreporter.line(f"{verdict} ({len(names)}): {', '.join(sorted(names))}")
        if not self.kernels:
            terminalreporter.line("No test launched a kernel, so nothing was checked.")


def _findings(results: Any) -> str:
    """Of configurations that have the very same hazards, one is shown."""
    found = {r.artifacts.get("hazards", r.detail): r for r in results if r.verdict != "pass"}
    return "\n\n".join(
        f"{result.verdict} in {result.case['kernel']}: {result.detail}\n"
        f"with {result.case['config']}\n{result.artifacts.get('hazards', '')}"
        for result in found.values()
    )
