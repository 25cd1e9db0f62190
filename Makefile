PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
# The Slurm releases that `make test` runs the lab with, and how many subsets of GPUs its sweeps step over.
RELEASES ?= 24.11 26.05
EVERY ?= 37
ifdef SLURM_INCLUDE
export BINDGEN_EXTRA_CLANG_ARGS = -I$(SLURM_INCLUDE)
endif

BUILT = $(or $(CARGO_TARGET_DIR),target)/release
PLUGIN = $(LIBDIR)/slurm/gpu_remap.so
SHARE = $(DESTDIR)$(PREFIX)/share
PYTHON = target/venv/bin/python

.PHONY: build install uninstall deb rpm deps demo test lint bench differential fuzz

build:
	cargo build --release --workspace --locked

# It builds only what is absent, so that `sudo make install` needs no cargo after `make`.
# install(1) replaces a file and does not write into it, so running steps keep the old plugin.
install: $(if $(and $(wildcard $(BUILT)/libgpu_remap.so),$(wildcard $(BUILT)/gpu-remap)),,build)
	install -D -m 644 $(BUILT)/libgpu_remap.so "$(DESTDIR)$(PLUGIN)"
	install -D -m 755 $(BUILT)/gpu-remap "$(DESTDIR)$(PREFIX)/bin/gpu-remap"
	install -d "$(SHARE)/gpu-remap" "$(SHARE)/bash-completion/completions" "$(SHARE)/zsh/site-functions" \
		"$(SHARE)/fish/vendor_completions.d"
	umask 022; sed 's|/usr/local/lib/slurm/gpu_remap.so|$(PLUGIN)|' plugstack.conf.example >"$(SHARE)/gpu-remap/gpu-remap.conf"
	umask 022; $(BUILT)/gpu-remap man "$(SHARE)/man/man1"
	umask 022; $(BUILT)/gpu-remap completions bash >"$(SHARE)/bash-completion/completions/gpu-remap"
	umask 022; $(BUILT)/gpu-remap completions zsh >"$(SHARE)/zsh/site-functions/_gpu-remap"
	umask 022; $(BUILT)/gpu-remap completions fish >"$(SHARE)/fish/vendor_completions.d/gpu-remap.fish"

uninstall:
	rm -rf "$(DESTDIR)$(PLUGIN)" "$(DESTDIR)$(PREFIX)/bin/gpu-remap" "$(SHARE)/gpu-remap" "$(SHARE)"/man/man1/gpu-remap*.1 \
		"$(SHARE)/bash-completion/completions/gpu-remap" "$(SHARE)/zsh/site-functions/_gpu-remap" \
		"$(SHARE)/fish/vendor_completions.d/gpu-remap.fish"

deb rpm: build
	packaging/package $@

deps:
	@tools/deps

demo: deps
	@PYTHONPATH=tests/lab $(PYTHON) tests/demo.py

test: deps
	cargo test --locked --workspace --exclude spank-plugin
	$(PYTHON) -m pytest --slurm=$(firstword $(RELEASES)) --every=$(EVERY)
	for release in $(wordlist 2,9,$(RELEASES)); do \
		$(PYTHON) -m pytest --slurm=$$release --every=$(EVERY) -m 'not any_release' || exit; done

lint: deps
	tools/lint

bench: deps
	cargo bench --locked -p gres-mapper --bench plan
	PYTHONPATH=tests/lab:tests $(PYTHON) tests/bench/run.py

differential: deps
	PYTHONPATH=tests/lab:tests $(PYTHON) tests/campaign.py

FUZZ_SECONDS ?= 60
fuzz:
	for target in $$(cargo +nightly fuzz list); do \
		cargo +nightly fuzz run $$target -- -dict=fuzz/words.dict -len_control=0 -max_len=512 \
			-max_total_time=$(FUZZ_SECONDS) -timeout=2 -rss_limit_mb=1024 || exit; done
