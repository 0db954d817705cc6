# Fuzzes each parser for FUZZ_SECONDS. An input that fails is left in fuzz/artifacts/.

FUZZ_SECONDS ?= 180
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
CARGO_FUZZ ?= build/cargo-fuzz/bin/cargo-fuzz

.PHONY: fuzz

build/cargo-fuzz/bin/cargo-fuzz:
	cargo install --locked --debug --root build/cargo-fuzz --target-dir build/cargo-fuzz/target cargo-fuzz@0.13.2

# The parsers are safe Rust, so they need no sanitizer, and so no nightly compiler.
fuzz: interpreter $(CARGO_FUZZ)
	@$(APT) g++
	cp Cargo.lock fuzz/
	for target in $(FUZZ_TARGETS); do \
		mkdir -p build/fuzz/corpus/$$target && \
		$(CARGO_FUZZ) run --sanitizer none --target-dir build/fuzz $$target build/fuzz/corpus/$$target \
			$$(find fuzz/seeds -name $$target -type d) -- -max_total_time=$(FUZZ_SECONDS) -timeout=20 || exit; \
	done
	$(call with-module,$(LUA)) $(LUA) fuzz/sizes.lua $(FUZZ_SECONDS)
