"""The C++ kernel tests: for every instruction set, and under ASan and UBSan."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from treadle.backends.cpu import _native

ROOT = Path(__file__).parents[3]
INT8_DIGEST = "984b1720"  # every kernel set with an integer dot product gives these bits
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def require(is_present, what):
    if not is_present:
        assert not os.environ.get("CI"), f"CI must install {what}"
        pytest.skip(f"needs {what}")


def run_kernel_test(name, flags, *options, emulator=()):
    """Return each kernel set's digest of an int8 product. The build folder is kept for speed."""
    folder = ROOT / "build" / f"kernel-test-{name}"
    configure = ["cmake", "-S", ROOT, "-B", folder, "-DTREADLE_KERNEL_TEST=ON", *options]
    # One unit parses the standard headers once, which is much of an unoptimized build's time.
    configure += ["-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"]
    for command in (
        [*configure, f"-DCMAKE_CXX_FLAGS={flags}"],
        ["cmake", "--build", folder, "--parallel", str(os.cpu_count())],
        [*emulator, folder / "kernel_test"],
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return {line.partition(":")[0]: line.split()[-1] for line in done.stdout.splitlines()}


def test_this_cpus_kernels_under_sanitizers():
    require(shutil.which("cmake"), "cmake")
    digests = run_kernel_test("sanitized", f"-O0 {SANITIZERS}")
    assert list(digests) == _native.usable_kernels()
    for name in digests.keys() - {"avx512bw", "avx2", "portable"}:
        assert digests[name] == INT8_DIGEST, name


def test_newer_x86_kernels_in_emulation():
    require(Path("/usr/include/simde").is_dir(), "libsimde-dev")
    digests = run_kernel_test("simde", "-O0", "-DTREADLE_SIMDE=ON")
    for name in ("amx", "avx512bf16", "avx512", "avxvnni"):
        assert digests[name] == INT8_DIGEST, name


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 needs to emulate ARM")
def test_arm_kernels_in_qemu():
    compiler, qemu = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    require(compiler and qemu, "g++-aarch64-linux-gnu and qemu-user")
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
    cross += [f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_EXE_LINKER_FLAGS=-static"]
    digests = run_kernel_test("neon", "-O1", *cross, emulator=[qemu, "-cpu", "max"])
    assert digests["i8mm"] == digests["neon"] == INT8_DIGEST
