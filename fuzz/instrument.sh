#!/bin/sh
# Cargo's RUSTC_WORKSPACE_WRAPPER: our own crates get coverage, AddressSanitizer and overflow checks, and
# the dependencies of the release build are used as they are.
RUSTC_BOOTSTRAP=1 exec "$@" -Zsanitizer=address -Coverflow-checks=on -Cdebug-assertions=on -Copt-level=1 -Zthinlto=no \
    -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares
