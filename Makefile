PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
# The Slurm release that the tests use: 24.11 or 26.05.
SLURM ?= 24.11
# The sweeps try every Nth subset of a node's GPUs.
EVERY ?= 37
# A configured source tree has the headers too.
ifdef SLURM_SOURCE
override SLURM_SOURCE := $(abspath $(SLURM_SOURCE))
export SLURM_SOURCE
SLURM_INCLUDE ?= $(SLURM_SOURCE)
endif
ifdef SLURM_INCLUDE
export BINDGEN_EXTRA_CLANG_ARGS = -I$(abspath $(SLURM_INCLUDE))
endif

# Packages keep their files' times, so cargo cannot see that Slurm was upgraded in place. This tells it.
export SLURM_HEADERS_RELEASE := $(firstword $(shell BINDGEN_EXTRA_CLANG_ARGS='$(BINDGEN_EXTRA_CLANG_ARGS)' packaging/slurm-release 2>/dev/null))

BUILT = $(or $(CARGO_TARGET_DIR),target)/release
PLUGIN = $(LIBDIR)/slurm/gpu_remap.so
SHARE = $(DESTDIR)$(PREFIX)/share
PYTHON = target/venv/bin/python
PYTEST = $(PYTHON) -m pytest --every=$(EVERY) --slurm=$(SLURM)

.PHONY: build install uninstall dist deb rpm wheel deps demo test test-ci test-all test-big test-gpu recipes mutants lint bench differential fuzz

# Built together, the plugin would get the command's features of the library, and their crates.
build:
	cargo build --release --locked -p gpu-remap
	cargo build --release --locked -p spank-plugin

# It builds what is absent, or may be for another Slurm than that of the headers. Otherwise `sudo make install` needs no cargo.
# install(1) replaces a file and does not write into it, so running steps keep the old plugin.
IS_BUILT = $(and $(wildcard $(BUILT)/libgpu_remap.so),$(wildcard $(BUILT)/gpu-remap))
IS_STALE = $(filter-out $(shell packaging/plugin-release $(BUILT)/libgpu_remap.so 2>/dev/null),$(SLURM_HEADERS_RELEASE))
install: $(if $(or $(SLURM_INCLUDE),$(if $(IS_BUILT),$(IS_STALE),absent)),build)
	install -D -m 644 $(BUILT)/libgpu_remap.so "$(DESTDIR)$(PLUGIN)"
	install -D -m 755 $(BUILT)/gpu-remap "$(DESTDIR)$(PREFIX)/bin/gpu-remap"
	install -d "$(SHARE)/gpu-remap" "$(SHARE)/bash-completion/completions" "$(SHARE)/zsh/site-functions" \
		"$(SHARE)/fish/vendor_completions.d"
	install -m 644 gres-mapper/src/runtime/apptainer.env "$(SHARE)/gpu-remap"
	umask 022; sed 's|/usr/local/lib/slurm/gpu_remap.so|$(PLUGIN)|' plugstack.conf.example >"$(SHARE)/gpu-remap/gpu-remap.conf"
	umask 022; $(BUILT)/gpu-remap man "$(SHARE)/man/man1"
	umask 022; $(BUILT)/gpu-remap completions bash >"$(SHARE)/bash-completion/completions/gpu-remap"
	umask 022; $(BUILT)/gpu-remap completions zsh >"$(SHARE)/zsh/site-functions/_gpu-remap"
	umask 022; $(BUILT)/gpu-remap completions fish >"$(SHARE)/fish/vendor_completions.d/gpu-remap.fish"

uninstall:
	rm -rf "$(DESTDIR)$(PLUGIN)" "$(DESTDIR)$(PREFIX)/bin/gpu-remap" "$(SHARE)/gpu-remap" "$(SHARE)"/man/man1/gpu-remap*.1 \
		"$(SHARE)/bash-completion/completions/gpu-remap" "$(SHARE)/zsh/site-functions/_gpu-remap" \
		"$(SHARE)/fish/vendor_completions.d/gpu-remap.fish"

dist rpm:
	packaging/$@

deb: build
	packaging/deb

wheel:
	packaging/wheel

deps:
	@tools/deps

demo: deps
	@PYTHONPATH=tests/lab $(PYTHON) tests/demo.py

# One test or more of each rule, and the main test of each feature.
test: deps
	cargo test --locked
	$(PYTEST) -m 'not slow and not thorough'

# What CI runs after `make test`: the part of `make test-all` that needs no further program.
test-ci: deps
	cargo test --locked --test allocations -- --ignored every_order without_constraint
	$(PYTEST) -m 'thorough and not slow'
	$(PYTEST) --slurm=26.05 -m 'not slow and not any_release'

test-all: deps
	cargo test --locked -- --include-ignored --skip with_every_number_of_tasks
	tools/deps lintian
	tools/msrv
	tools/cross
	$(PYTEST) --profile=release

test-big:
	@tools/deps cpio qemu-system-x86
	$(PYTEST) --profile=release tests/big $(if $(SAMPLE),-m sample)

test-gpu:
	cargo build --release --locked -p gpu-remap
	python3 tests/gpu/check.py $(BUILT)/gpu-remap
	python3 tests/gpu/mps.py $(BUILT)/gpu-remap

recipes: deps
	$(PYTEST) --profile=release tests/recipes

# The sweeps over every subset are left out, since they would run for each mutant.
SHARD ?= 0/7
mutants:
	cargo mutants -p gres-mapper -p slurm-conf --all-features --profile mutants --sharding round-robin --shard $(SHARD) \
		--output target --jobs 2 --timeout 25 -- --tests -- --skip _subset --skip every_order --skip every_small

lint: deps
	tools/lint

bench: deps
	cargo bench --locked --bench plan --bench gres
	PYTHONPATH=tests/lab:tests $(PYTHON) tests/bench/run.py

differential: deps
	PYTHONPATH=tests/lab:tests $(PYTHON) tests/campaign.py

FUZZ_SECONDS ?= 60
fuzz:
	for target in $$(cargo +nightly fuzz list); do \
		cargo +nightly fuzz run $$target -- -dict=fuzz/words.dict -len_control=0 -max_len=512 \
			-max_total_time=$(FUZZ_SECONDS) -timeout=2 -rss_limit_mb=1024 || exit; done
