# One folder that runs the specs, examples and benchmarks on a machine with no Lua or Rust.

BUNDLE ?= build/bundle
# Naming a LuaJIT module that is already built leaves cargo out.
MODULE := $(call module-for,luajit)

.PHONY: bundle bundle-packages check-bundle

bundle: bundle-packages $(MODULE)
	scripts/make-bundle '$(MODULE)' '$(BUNDLE)'

bundle-packages:
	@$(APT) $(call missing-lua,luajit) libluajit-5.1-2 lua-busted $(COMMAND_PACKAGES)

check-bundle: bundle
	scripts/check-bundle '$(BUNDLE)'
