PYTHON ?= python3

BIN := .tools/test/bin
VENVS := $(patsubst %,.tools/%/installed,test emulator sam)
SERVERS := kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd vault=2.0.1 minio-server

.PHONY: build tools

build:
	cargo build --locked --workspace --bins

tools: $(VENVS)

.tools/%/installed: tests/requirements/%.txt
	$(PYTHON) -m venv .tools/$*
	.tools/$*/bin/python -m pip install --quiet --no-compile --no-deps --requirement $<
	@touch $@
