"""Builds, tests and measures Treadle on a GPU host without a network.

It needs only the standard library and pip, and changes none of the host's packages.
"""

import argparse
import os
import signal
import site
import subprocess
import sys
import sysconfig
import time
import tomllib
import venv
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
ENVIRONMENT = REPOSITORY / ".venv-gpu"
TESTS = {
    path.stem.removeprefix("test_"): str(path.relative_to(REPOSITORY))
    for path in sorted(REPOSITORY.glob("tests/backends/torch/test_*.py"))
}
PARTS = [*TESTS, "profile", "benchmark"]
_FROM_THE_HOST = ("torch", "transformers", "triton")
_NEWEST_GLIBC = 31  # 2.31, which the wheels of llguidance need
_SECONDS_TO_REPORT = 15


def requirements() -> list[str]:
    """What building, running and the GPU tests need, but for the host's own large packages."""
    settings = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    needed = settings["build-system"]["requires"] + settings["project"]["dependencies"]
    needed += settings["project"]["optional-dependencies"]["gpu-test"]
    return [line for line in needed if not line.startswith(_FROM_THE_HOST)]


def download(args: argparse.Namespace) -> int:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, _NEWEST_GLIBC + 1))]
    command = [sys.executable, "-m", "pip", "download", "--only-binary=:all:"]
    command += [f"--dest={args.wheels}", f"--python-version={args.python_version}"]
    command += [f"--platform={tag}_{args.machine}" for tag in tags]
    return subprocess.run([*command, *requirements()]).returncode


def make_environment() -> str:
    """A virtual environment that sees the host's packages behind its own. Return its Python."""
    venv.create(ENVIRONMENT, symlinks=True)
    # `system_site_packages` would miss them where the host's Python is a virtual environment too.
    folders = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
    lines = [f"import site; site.addsitedir({folder!r})" for folder in folders]
    lines.append(str(REPOSITORY / "src"))  # most parts can run even if the build fails
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(ENVIRONMENT)}))
    (own / "host.pth").write_text("\n".join(lines))
    return str(ENVIRONMENT / "bin" / "python")


def commands(args: argparse.Namespace, python: str) -> dict[str, list[str]]:
    """A process for each part, since a fault on a GPU spoils all later work in its process."""
    pip = [python, "-m", "pip", "install", "--no-index", f"--find-links={args.wheels.resolve()}"]
    build = ["--no-build-isolation", "--no-deps", "--config-settings=build-dir=build/gpu"]
    pytest = [python, "-m", "pytest", "-p", "pytest_timeout", "-v", "--tb=short"]
    small = ["--device=cpu", "--tiny", "--requests=4"] if args.device == "cpu" else []
    parts = {name: [*pytest, path] for name, path in TESTS.items()}
    parts["profile"] = [python, "-m", "benchmarks.gpu_profile", *small]
    parts["benchmark"] = [python, "-m", "benchmarks.gpu", *small]
    parts["benchmark"] += ["--lengths", "5", "20"] if small else []
    return {
        "install": [*pip, "--quiet", *requirements()],
        "build": [*pip, "--quiet", *build, "--editable", "."],
        **{name: parts[name] for name in args.parts or PARTS},
    }


def run_each(parts: dict[str, list[str]], variables: dict[str, str], seconds: float | None) -> int:
    """Run them all, whatever fails, and print a summary. Return 1 unless all have passed."""
    first_start, summary = time.monotonic(), []
    for name, command in parts.items():
        start = time.monotonic()
        left = None if seconds is None else first_start + seconds - start
        print(f"\n==== {name}", flush=True)
        outcome = "not run" if left is not None and left <= 0 else _run(command, variables, left)
        summary.append((name, outcome, time.monotonic() - start))
    print("\n==== summary")
    for name, outcome, taken in summary:
        print(f"{name:12}{taken:>6.0f} s  {outcome}")
    return int(any(outcome != "passed" for _, outcome, _ in summary))


def _run(command: list[str], variables: dict[str, str], seconds: float | None) -> str:
    with subprocess.Popen(command, cwd=REPOSITORY, env=os.environ | variables) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then reports the failures so far
            try:
                process.wait(_SECONDS_TO_REPORT)
            except subprocess.TimeoutExpired:
                process.kill()
            return "out of time"
    return f"FAILED with status {status}" if status else "passed"


def run(args: argparse.Namespace) -> int:
    variables = {
        "TREADLE_TEST_GPU": "1" if args.device == "cuda" else "",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the host may have any
        "PYTHONUNBUFFERED": "1",
    }
    return run_each(commands(args, make_environment()), variables, args.time_limit)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    actions = parser.add_subparsers(required=True)
    fetching = actions.add_parser("download", help="fill a folder of wheels, with a network")
    fetching.set_defaults(action=download)
    fetching.add_argument("wheels", type=Path)
    fetching.add_argument("--python-version", default="3.12", help="the GPU host's (default: 3.12)")
    fetching.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    running = actions.add_parser("run", help="build, test and measure, without a network")
    running.set_defaults(action=run)
    add = running.add_argument
    add("wheels", type=Path)
    add("--parts", nargs="+", choices=PARTS, help="what to run after the build (default: all)")
    add("--time-limit", type=float, metavar="SECONDS", help="then stop and print the summary")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at tiny sizes")
    args = parser.parse_args(argv)
    if args.action is run and not any(args.wheels.glob("*.whl")):
        running.error(f"{args.wheels} holds no wheels: fill it with the `download` command")
    return args


if __name__ == "__main__":
    arguments = parse(None)
    sys.exit(arguments.action(arguments))
