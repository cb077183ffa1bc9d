# Each target sets up all that it needs in .venv. Pass arguments with ARGS, as in `make demo ARGS="--seed 1"`.
PYTHON ?= python3
# The variable lets pyenv find a 3.12 that is not its current version.
HARBOR_PYTHON ?= env PYENV_VERSION=3.12 python3.12
# `make test` runs in this many processes, a file at a time. With 0 it runs in pytest's own.
WORKERS ?= 3
BIN := .venv/bin
# Installs into the environment of the Python that is its argument. Compiling every module of every library would take
# longer than installing them, and few are ever imported.
INSTALL ?= $(1) -m pip install --quiet --no-compile
WITH_TRITON := PYTHONPATH=$(CURDIR)/.venv/triton $(BIN)/python
CPU_BUILD := $(if $(filter Linux,$(shell uname)),=cpu*)

.PHONY: demo test test-kernels test-vllm services harbor bench simulate lint docs

demo: .venv/package-installed
	$(BIN)/tinsmith demo $(ARGS)

# Each process has one thread, because PyTorch slows several times over with more threads than cores.
test: .venv/installed .venv/cookbook-installed .venv/trl-installed .venv/mistral/installed .venv/sdk-0.25/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

# The GPU path on a simulated device, with its kernels under Triton's interpreter. It needs Linux and a CPU build of torch.
test-kernels: .venv/installed .venv/triton/installed
	TRITON_INTERPRET=1 $(WITH_TRITON) -m pytest -p benchmarks.simulated tests/backends/torch/kernels tests/backends/torch/simulated $(ARGS)

simulate: .venv/installed .venv/triton/installed
	$(WITH_TRITON) -m benchmarks.simulated $(ARGS)

# These start the real vLLM, which may have an environment of its own: make test-vllm TINSMITH_VLLM=PATH/bin/vllm
test-vllm: .venv/installed
	$(BIN)/pytest -m vllm tests/backends/vllm $(ARGS)

# The tests of PostgreSQL, S3, the sandbox and GGUF start these programs themselves, and skip without them.
services: .venv/services/installed $(if $(filter Linux,$(shell uname)),.venv/services/bin/bwrap)
services: $(if $(shell command -v tmux),,.venv/services/bin/tmux)
services: .venv/services/llama-installed .venv/services/bin/ollama

# Harbor needs a newer Python than the rest. Its tests skip without it.
harbor: .venv/harbor/installed

bench: .venv/installed .venv/bench-installed
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the settings reference and the table of chat formats from the code, and then the site to build/docs.
docs: .venv/installed .venv/trl-installed
	$(BIN)/python -m manual.reference
	$(BIN)/python -m manual.chat_formats
	$(BIN)/mkdocs build --strict $(ARGS)

# The demo needs none of the extras, so it does not wait for them.
.venv/installed: EXTRAS := [dev]
.venv/installed .venv/package-installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tinsmith needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(call INSTALL,$(BIN)/python) --constraint constraints.txt --editable '.$(EXTRAS)'
	touch .venv/package-installed $@

# Without its requirements, because tml-renderers is not to be had everywhere, and only models that we do not test use it.
.venv/cookbook-installed: .venv/installed tests/cookbook/requirements.txt
	$(call INSTALL,$(BIN)/python) --constraint constraints.txt --requirement tests/cookbook/requirements.txt
	$(call INSTALL,$(BIN)/python) --constraint constraints.txt --no-deps tinker-cookbook
	touch $@

# The tests read the real chat templates that it holds, and import nothing of it.
.venv/trl-installed: .venv/installed benchmarks/requirements.txt
	$(call INSTALL,$(BIN)/python) --no-deps --requirement benchmarks/requirements.txt
	touch $@

.venv/bench-installed: .venv/installed benchmarks/requirements.txt
	$(call INSTALL,$(BIN)/python) --constraint constraints.txt --requirement benchmarks/requirements.txt
	touch $@

# The oldest Triton that we support, apart from the rest, since its interpreter fails with numpy 2.4.
.venv/triton/installed: | .venv/installed
	$(call INSTALL,$(BIN)/python) --upgrade --no-deps --target $(@D) triton==3.6.0 numpy==2.3.5
	touch $@

# Apart from the rest, since transformers chooses other tokenizers wherever it finds mistral_common.
.venv/mistral/installed: | .venv/installed
	$(call INSTALL,$(BIN)/python) --upgrade --no-deps --target $(@D) \
		mistral_common==1.13.1 pydantic-extra-types==2.11.1 pycountry==26.2.16
	touch $@

.venv/services/installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		seaweedfs=4.18 $(if $(wildcard /usr/lib/postgresql/*/bin/initdb),,postgresql)
	touch $@

.venv/services/bin/bwrap: | .venv/services/installed
	micromamba install --quiet --yes --prefix $(CURDIR)/.venv/services --override-channels --channel conda-forge \
		bubblewrap=0.11

.venv/services/bin/tmux: | .venv/services/installed
	micromamba install --quiet --yes --prefix $(CURDIR)/.venv/services --override-channels --channel conda-forge tmux=3

# Later builds on conda-forge leave out the converter.
.venv/services/llama-installed: | .venv/services/installed
	micromamba install --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		'llama.cpp=8646$(CPU_BUILD)'
	touch $@

# Apart from the rest, since it crashes with llama.cpp's libraries.
.venv/services/bin/ollama: | .venv/services/installed
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/ollama --override-channels --channel conda-forge \
		'ollama=0.24$(CPU_BUILD)'
	ln -s ../../ollama/bin/ollama $@

.venv/harbor/installed: tests/agents/harbor_plugins/requirements.txt
	@$(HARBOR_PYTHON) -c '' || { echo 'Harbor needs Python 3.12: try make harbor HARBOR_PYTHON=PATH' >&2; exit 1; }
	$(HARBOR_PYTHON) -m venv $(@D)
	$(call INSTALL,$(@D)/bin/python) --no-deps --requirement $<
	touch $@

# The oldest SDK that the server supports cannot share an environment with the newest.
.venv/sdk-0.25/installed:
	$(PYTHON) -m venv $(@D)
	$(call INSTALL,$(@D)/bin/python) tinker==0.25.0
	touch $@
