PYTHON ?= python3
PREFIX ?= /usr/local
VENV   ?= .venv
BIN    := $(VENV)/bin
PY     ?= $(abspath $(BIN)/python)
OUT    ?= $(CURDIR)
PYTEST := $(BIN)/pytest

.PHONY: build demo fixture install clean lint bench references wheels generated protos kernels shim
.PHONY: test test-granite test-system test-gpu test-agents test-gguf test-lm-eval soak fuzz
.PHONY: test-engines test-cas test-key-rotation test-hedge test-relay-exec

# Many Python images set PYTHONDONTWRITEBYTECODE, and there every start would compile the package.
build: $(VENV)/installed
	@$(MAKE) -s --no-print-directory generated
	@$(PY) -m compileall -q lumabri tests/support

demo: build
	@$(BIN)/lumabri demo

fixture: build
	rm -rf build/fixture
	$(BIN)/lumabri fixture build/fixture

# An environment of its own, so that the system's Python packages are left alone.
install:
	$(PYTHON) -m venv $(PREFIX)/lib/lumabri
	$(PREFIX)/lib/lumabri/bin/pip install --quiet .
	mkdir -p $(PREFIX)/bin
	ln -sf $(addprefix $(abspath $(PREFIX))/lib/lumabri/bin/,$(notdir $(wildcard cmd/*))) $(PREFIX)/bin

# Zig's C compiler brings each system's headers, so any Linux machine builds all three.
# The shim needs glibc 2.34.
wheels: $(VENV)/installed-wheels
	$(call wheel,x86_64-linux-gnu.2.34,manylinux_2_34_x86_64)
	$(call wheel,aarch64-linux-gnu.2.34,manylinux_2_34_aarch64)
	$(call wheel,aarch64-macos.14.0,macosx-14.0-arm64)

ZIG   = $(shell $(PY) -c 'import ziglang; print(*ziglang.__path__)')/zig
wheel = CC='$(ZIG) cc -g0 -target $(1)' _PYTHON_HOST_PLATFORM=$(2) FLAGS_neondot=-mcpu=baseline+dotprod \
	$(PY) -m build --no-isolation

clean:
	rm -rf build dist lumabri/v1/*_pb2* lumabri/kernels/_ffi.py lumabri/*/*.so

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PY) -c '$(patsubst benchmarks/%.py,import benchmarks.%;,$(wildcard benchmarks/[a-z]*.py))'

# IK is the path of ik_llama.cpp's llama-bench. BENCH has other options, such as --only Qwen3.
bench: build
	$(PY) -m benchmarks.engine $(if $(IK),--ik $(IK)) $(BENCH)

# Tests. These six together run everything.

# Many tests wait for a lease or a timeout, so there is a worker more than there are cores.
WORKERS ?= $(shell n=$$(nproc); echo $$((n < 8 ? n + 1 : 8)))

test: build
	$(PYTEST) -n $(WORKERS) --dist loadfile -m 'not granite and not system and not gpu and not agents and not gguf'

test-granite: build
	$(PYTEST) -m granite

test-system: build $(VENV)/installed-cuda $(VENV)/installed-wheels
	$(PYTEST) -n 2 --dist loadfile -m 'system and not granite'

test-gpu: build $(VENV)/installed-cuda
	$(PYTEST) -m gpu
	$(PY) -m benchmarks.gpu

test-agents: build
	npm install --prefix build/agents @anthropic-ai/claude-code @openai/codex opencode-ai
	$(PYTEST) -m agents

test-gguf: build
	$(PYTEST) -m gguf -rP --show-capture=stdout

# Longer forms of two tests in test-system. Another SEED gives other faults and inputs.

SEED ?= 0

soak: build
	CHAOS_SEED=$(SEED) CHAOS_MINUTES=$(or $(MINUTES),20) LIAR_REPLIES=200 $(PYTEST) -s tests/chaos
	EVERY_FAULT=1 EVERY_CASE=1 $(PYTEST) tests/swarm/test_span_faults.py tests/swarm/test_splitting.py

fuzz: build
	FUZZ_SEED=$(SEED) FUZZ_SECONDS=$(or $(SECONDS_EACH),10) $(PYTEST) -s tests/fuzz tests/mount/test_http2.py

# Tests by subject.

# make passes MODEL=DIR on to the tests.
test-engines: build
	EVERY_CASE=1 $(PYTEST) tests/families tests/engine/text tests/engine/test_layers.py \
		tests/engine/test_fusion.py tests/swarm/test_span_families.py

test-cas: build
	$(PYTEST) tests/store tests/cli/test_cache.py

test-key-rotation: build
	$(PYTEST) tests/cli/test_key_rotation.py tests/swarm/test_versions.py tests/trust/test_keys.py

test-hedge: build
	$(PYTEST) tests/swarm/test_hedging.py tests/swarm/test_expert_checks.py tests/swarm/test_failover.py

test-relay-exec: build
	$(PYTEST) tests/tracker/test_relay.py tests/peer/test_unreachable_donor.py \
		tests/peer/test_wiretap.py tests/rpc/test_guard.py tests/rpc/test_tls.py

# Remakes tests/references with transformers, mlx-lm and mlx-vlm, in an environment of their own.
REFERENCE_PY ?= build/references/bin/python

references: build $(REFERENCE_PY)
	$(PY) -m tests.references.make_logits $(REFERENCE_PY)
	$(PY) -m tests.references.make_heads $(REFERENCE_PY)
	$(PY) -m tests.references.make_gguf
	$(REFERENCE_PY) -m tests.references.make_real
	$(REFERENCE_PY) -m tests.references.conversations
	$(REFERENCE_PY) -m tests.references.lm_eval_scores > tests/references/lm_eval_scores.json

# Runs lm-eval itself against the API, where test-granite only sends what it would.
test-lm-eval: build $(REFERENCE_PY)
	REFERENCE_PY=$(REFERENCE_PY) $(PYTEST) -s tests/api/test_lm_eval.py

build/references/bin/python:
	$(PYTHON) -m venv build/references
	$@ -m pip install --quiet torch==2.13.0 transformers accelerate 'mlx[cpu]' mlx-lm mlx-vlm 'lm-eval[api]'

# Setting up.

$(VENV)/installed: pyproject.toml
	@echo "Installing Lumabri into $(VENV); this takes a minute or two."
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

$(VENV)/installed-%: $(VENV)/installed
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

# What a wheel holds beyond the sources. setup.py calls this with its own OUT and PY.
generated: protos kernels shim

PROTOS := $(wildcard protos/lumabri/v1/*.proto)
protos: $(PROTOS:protos/%.proto=$(OUT)/%_pb2.py)

$(OUT)/%_pb2.py: protos/%.proto
	PATH="$(dir $(PY)):$$PATH" $(PY) -m grpc_tools.protoc -Iprotos $< --python_out=$(OUT) \
		--grpc_python_out=$(OUT) --mypy_out=quiet:$(OUT) --mypy_grpc_out=quiet:$(OUT)

kernels:
	@$(MAKE) -s -j$$(getconf _NPROCESSORS_ONLN) -C lumabri/kernels OUT=$(OUT)/lumabri/kernels PY=$(PY)

shim:
	@$(MAKE) -s -C preload OUT=$(OUT)/lumabri/mount
