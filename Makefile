# Each target sets up what it needs: Rust, a C compiler, make and Python 3.11 or later are enough.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
SOURCES := Cargo.toml Cargo.lock pyproject.toml \
	$(shell find loader-* shardtool -type f \( -name '*.rs' -o -name '*.py' -o -name '*.pyi' \
		-o -name '*.toml' -o -name '*.html' \) -not -path '*/tests/*')

.PHONY: demo dev docs test test-trainers test-arm soak fuzz memcheck lint wheel install bench clean

demo: $(VENV)/demo.done install
	$(BIN)/python examples/demo.py

test: $(VENV)/dev.done build/writers/done install
	-PYTHONPATH=tests/support $(BIN)/python -c "import servers; servers.install(); servers.install_ffmpeg()"
	cargo test --release --locked --workspace --lib --tests --exclude loader-py
	$(BIN)/pytest --numprocesses 3 -m "not alone"
	$(BIN)/pytest -m alone

test-trainers: build/wheel/done | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python build/trainers
	$(BIN)/uv pip install --quiet --python build/trainers/bin/python --group trainers \
		--reinstall-package shardline build/wheel/*.whl
	build/trainers/bin/pytest --confcutdir tests/other_trainers --timeout 900 tests/other_trainers

# These tests cover the code that differs between processors, and the values that must not.
ARM_TESTS ?= $(addprefix tests/,project/test_golden.py loader/test_order.py $(addprefix fields/test_,\
	audio.py augment.py cropped_decoding.py fields.py image_formats.py images.py members.py portable.py))
# qemu aborts when a forked child starts a thread, so the tests with worker processes are left out.
ARM_FORKS := workers or transform or reads_only_its_part or batch_of_empty_sounds or other_libraries_read
test-arm: $(VENV)/build.done
	sh tests/support/arm.sh $(abspath build/arm $(BIN))
	build/arm/bin/python -m pytest --numprocesses 2 --timeout 1200 -k "not ($(ARM_FORKS))" $(ARM_TESTS)

# Only the project's own crates get other settings, so the dependencies are those of the release build.
QUICK := $(foreach crate,$(wildcard loader-*) shardtool,$(foreach setting,opt-level=1 incremental=true codegen-units=64,\
	--config profile.release.package.$(crate).$(setting)))
dev: $(VENV)/dev.done $(VENV)/build.done
	rm -rf build/dev $(VENV)/install.done
	$(BIN)/maturin build --release --interpreter $(BIN)/python --out build/dev --auditwheel skip $(QUICK)
	$(INSTALL) --reinstall-package shardline build/dev/*.whl

# The pages link to examples and to files at the top, so the site is built from a copy with the same layout.
docs: $(VENV)/docs.done
	rm -rf build/manual && mkdir -p build/manual
	cp -R *.md NOTICE docs examples build/manual
	$(BIN)/mkdocs build --strict

SEED ?= 0
soak: $(VENV)/dev.done install
	$(BIN)/python tests/support/soak.py 1200 $(SEED)
	$(BIN)/python tests/support/soak_checkpoints.py 600 $(SEED)

# Each target runs for so many seconds, and goes on from the inputs that earlier runs kept.
SECONDS ?= 60
fuzz: $(VENV)/dev.done build/writers/done install
	RUSTC_WORKSPACE_WRAPPER=$(abspath fuzz/instrument.sh) \
		cargo build --release --locked --workspace --bin fuzz --features libfuzzer
	PYTHONPATH=tests/support $(BIN)/python fuzz/run.py $(SECONDS) $(TARGETS)

# Python's own allocator would hide its objects from valgrind, and the interpreter reads undefined bytes.
memcheck: $(VENV)/dev.done install
	CARGO_TARGET_$(shell rustc --print host-tuple | tr a-z- A-Z_)_RUNNER="valgrind --quiet --error-exitcode=1" \
		cargo test --release --locked --workspace --exclude loader-py --test memory
	PYTHONMALLOC=malloc valgrind --quiet --error-exitcode=1 --undef-value-errors=no --fair-sched=yes \
		--suppressions=tests/support/valgrind.supp $(BIN)/python tests/support/memcheck.py

lint: $(VENV)/dev.done
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --workspace --no-deps --locked
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

# It takes two to three hours, and over 80 GB in DATA. A peer that fails to install is left out.
DATA ?= build/data
bench: $(VENV)/bench.done build/writers/done install
	-$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python build/peers
	-$(BIN)/uv pip install --quiet --python build/peers/bin/python --group peers
	-$(BIN)/uv pip install --quiet --python build/peers/bin/python --only-binary :all: nvidia-dali-cuda130
	-PYTHONPATH=tests/support $(BIN)/python -c "import servers; servers.install_ffmpeg()"
	-UV=$(abspath $(BIN))/uv PYTHON=$(abspath $(BIN))/python sh benches/ffcv.sh $(abspath build/ffcv)
	$(BIN)/python benches/make_data.py $(DATA)
	$(BIN)/python benches/peers.py --data $(DATA) --chart docs/peers.svg
	for name in ceilings disk columns orders limits remote packing tokenising token_rows chats in_place recordings clips recipes image_formats fast_decoding checkpoints waits cluster gpu; do $(BIN)/python benches/$$name.py --data $(DATA); done

# zig links against glibc 2.17, whatever this machine has.
wheel: $(VENV)/wheel.done
	rm -rf dist
	PATH="$(abspath $(BIN)):$$PATH" maturin build --release --zig --compatibility manylinux2014 --out dist

install: $(VENV)/install.done

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

$(VENV)/%.done: pyproject.toml | $(BIN)/uv
	$(INSTALL) --group $*
	touch $@

build/writers/done: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python build/writers
	$(BIN)/uv pip install --quiet --python build/writers/bin/python --group writers
	touch $@

# The tests' wheel is built for this machine, so that cargo's tests share its dependencies.
build/wheel/done: $(SOURCES) | $(VENV)/build.done
	rm -rf build/wheel
	$(BIN)/maturin build --release --interpreter $(BIN)/python --out build/wheel
	touch $@

$(VENV)/install.done: build/wheel/done
	$(INSTALL) --reinstall-package shardline build/wheel/*.whl
	touch $@

clean:
	rm -rf $(VENV) build dist target

.PRECIOUS: $(VENV)/%.done
