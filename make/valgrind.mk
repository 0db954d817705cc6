# The CPU specs under memcheck. LuaJIT has an allocator of its own, which hides its objects from valgrind.

VALGRIND_LUA ?= lua5.4
# Valgrind runs one thread at a time, and a waiting one must not keep the others out.
MEMCHECK := valgrind --quiet --error-exitcode=99 --fair-sched=yes --child-silent-after-fork=yes \
	--leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite
memcheck-environment = export $(call with-module,$(VALGRIND_LUA)) LUA_NCCL_BACKEND=cpu SPEC_TRANSPORT=host

.PHONY: valgrind valgrind-packages valgrind-specs valgrind-arguments valgrind-processes

# Valgrind does not follow the processes that specs start, so the two that do the most run by themselves.
valgrind: valgrind-specs valgrind-arguments valgrind-processes

valgrind-packages:
	@$(APT) $(call missing-lua,$(VALGRIND_LUA)) lua-busted $(COMMAND_PACKAGES) valgrind

valgrind-specs valgrind-arguments valgrind-processes: valgrind-packages $(call module-for,$(VALGRIND_LUA))

valgrind-specs:
	$(memcheck-environment) SPEC_PROGRAMS=2; \
		$(MEMCHECK) $(VALGRIND_LUA) scripts/busted.lua --run=one-process --exclude-tags=slow $(SPECS)

# Nobody takes the DLPack tensors that this exports, so it does not look for leaks.
valgrind-arguments:
	$(memcheck-environment) LUA_NCCL_DEVICES=2 LUA_NCCL_TIMEOUT=30 LUA_NCCL_TRACE=trace; \
		mkdir -p build/valgrind && cd build/valgrind && \
		$(MEMCHECK) --leak-check=no $(VALGRIND_LUA) ../../spec/support/property/arguments.lua 1 2 nccl tensor comm work plan file buckets store

valgrind-processes:
	$(memcheck-environment); \
		$(MEMCHECK) --trace-children=yes $(VALGRIND_LUA) bin/lua-nccl run -n 3 spec/support/soak/long_run.lua 1000 2 1
