#!/bin/sh
# Cross-compiles the wheel for 64-bit ARM Linux, and installs it for an ARM Python that runs under qemu. Afterwards,
# FOLDER/bin has `python` and `shardtool` for that machine. It needs an x86-64 Linux host with micromamba.
#
# Usage: arm.sh FOLDER BIN, where BIN has uv, maturin and the host's Python.
set -eu
arm=$1 host=$2 target=aarch64-unknown-linux-gnu
tools=$arm/tools root=$arm/tools/aarch64-conda-linux-gnu/sysroot

# Rust comes from conda-forge too, because rustup cannot add a target to every installation. Its newest release with a
# standard library for ARM is older than Cargo.toml asks for, and builds the code nevertheless.
[ -d "$tools" ] || micromamba create --quiet --yes --prefix "$tools" --channel conda-forge \
    rust=1.94.0 rust-std-$target=1.94.0 gcc_impl_linux-aarch64=14 sysroot_linux-aarch64=2.28 qemu-execve-aarch64
[ -d "$arm/python" ] || CONDA_OVERRIDE_GLIBC=2.28 micromamba create --quiet --yes --prefix "$arm/python" \
    --channel conda-forge --platform linux-aarch64 python=3.11 libstdcxx

mkdir -p "$arm/bin"
command() {
    printf '#!/bin/sh\n%s\n' "$2" >"$arm/bin/$1"
    chmod +x "$arm/bin/$1"
}
# Neoverse N1 has the instructions of the oldest ARM servers that hold GPUs.
command emulate "exec \"\${QEMU:-$tools/bin/qemu-execve-aarch64}\" -L '$root' -cpu neoverse-n1 \"\$@\""
# Python takes this script for its own executable, so the interpreters that it starts are emulated too.
command python "PYTHONHOME='$arm/python' exec '$arm/bin/emulate' -0 '$arm/bin/python' '$arm/python/bin/python' \"\$@\""
command shardtool "exec '$arm/bin/python' -c 'import sys, _shardtool; sys.exit(_shardtool.main())' \"\$@\""
command cross "export PATH='$tools/bin':\"\$PATH\" CARGO_TARGET_DIR='$arm/target' CARGO_BUILD_TARGET=$target
export CC_aarch64_unknown_linux_gnu=aarch64-conda-linux-gnu-gcc AR_aarch64_unknown_linux_gnu=aarch64-conda-linux-gnu-ar
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-conda-linux-gnu-gcc
exec \"\$@\""

rm -rf "$arm/wheel"
"$arm/bin/cross" "$host/maturin" build --release --target $target --compatibility manylinux_2_28 --out "$arm/wheel" \
    --ignore-rust-version
"$host/uv" pip install --quiet --python "$host/python" --python-platform aarch64-manylinux_2_28 --python-version 3.11 \
    --target "$arm/python/lib/python3.11/site-packages" --group arm --reinstall-package shardline "$arm"/wheel/*.whl
# Compiling torch's modules under emulation would take minutes. A few files of other packages do not compile.
"$host/python" -m compileall -qq -j 0 -x '/tests?/' "$arm/python/lib/python3.11" || true
