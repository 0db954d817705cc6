# docs/reference.md, which is generated from the type annotations.

.PHONY: docs docs-check
CI_TARGETS += docs-check

docs: interpreter
	$(LUA) scripts/generate-reference

docs-check: interpreter
	$(LUA) scripts/generate-reference --check
