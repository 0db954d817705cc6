# Installing with LuaRocks. The rockspec calls back into this Makefile for `module` and `install-files`.

TREE ?= $(HOME)/.luarocks

.PHONY: install install-files rock rock-packages check-rocks

install: rock-packages module
	scripts/luarocks-for '$(LUA)' --tree '$(TREE)' make
	@echo "To use it: eval \"\$$(scripts/luarocks-for '$(LUA)' --tree '$(TREE)' path)\""

install-files: module
	install -D $(call module-for,$(LUA)) "$${LIBDIR:?}/nccl/core.so"
	cp -R lua/. "$${LUADIR:?}"

rock: rock-packages
	@$(APT) git
	scripts/pack-rock '$(LUA)' build/rock

# Debian's luarocks brings the headers of Lua 5.1, and builds nothing by itself unless it also runs on 5.1.
rock-packages:
	@$(APT) $(call missing-lua,$(LUA)) $(if $(shell command -v luarocks),,luarocks lua5.1) $(COMMAND_PACKAGES)

check-rocks: rock
	scripts/check-rocks '$(LUA)' build/rock
