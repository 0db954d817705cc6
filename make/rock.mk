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

rock-packages:
	@$(APT) $(call missing-lua,$(LUA)) $(if $(shell command -v luarocks),,luarocks) $(COMMAND_PACKAGES)

check-rocks: rock
	scripts/check-rocks '$(LUA)' build/rock
