# PYTHON is a version or an interpreter's path. uv finds it, or downloads it.
PYTHON ?= $(shell cat .python-version)
PLAIN_PYTHON ?= 3.15
VENV ?= .venv
PLAIN_VENV := .venv-plain
BIN := $(VENV)/bin
UV := .tools/bin/uv
TEST_PACKAGES := pytest pytest-timeout pytest-xdist hypothesis
export UV_SYSTEM_CERTS ?= true

.PHONY: demo lint test test-plain test-gpu
.PRECIOUS: $(VENV)/.%

# Follow people through two drawn clips, or through VIDEO, and write demo/report.html.
demo: $(VENV)/.video
	$(if $(IMAGES),$(error make demo takes VIDEO=file. For crops, use cdpm index and cdpm search))
	$(BIN)/cdpm $(if $(value VIDEO),track "$$CDPM_DEMO_VIDEO",measure demo) --out demo
# Through the environment, so that neither make nor the shell interprets the file's name.
unexport VIDEO
demo: export CDPM_DEMO_VIDEO := $(value VIDEO)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

test: lint $(VENV)/.test-hosts
	$(BIN)/pytest -q -n 2 --dist loadfile

# The tests that need no extra, against an installed wheel on the latest Python.
test-plain: | $(UV)
	$(call create_venv,$(PLAIN_PYTHON),$(PLAIN_VENV) --clear)
	$(UV) pip install -q --python $(PLAIN_VENV) --reinstall-package cdpm . $(TEST_PACKAGES)
	$(PLAIN_VENV)/bin/pytest -q -n 2 --dist loadfile --plain-install tests/runtime tests/cli

# Install your GPU packages into VENV first: docs/gpu.md and docs/jetson.md say which.
test-gpu: $(VENV)/.train
	$(UV) pip install -q --python $(VENV) $(TEST_PACKAGES)
	$(BIN)/pytest -m gpu -rs $$(grep -rl --include='test_*.py' 'mark\.gpu' tests)

create_venv = $(UV) venv -q --seed --python "$1" $2 || { \
	echo "Python $1 is missing, and could not be downloaded. Install it from" \
	"https://www.python.org/downloads/, or run: make PYTHON=/path/to/python" >&2; exit 1; }

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install -q uv

$(BIN)/python: | $(UV)
	@$(call create_venv,$(PYTHON),$(VENV))

# .video, .train or .dev: the extra of that name is installed. The trackers depend on OpenCV's
# desktop build, which needs libGL, so the headless build replaces it.
$(VENV)/.%: pyproject.toml | $(BIN)/python $(UV)
	echo opencv-python | $(UV) pip install --python $(VENV) --excludes - -e ".[$*]" \
		$(if $(filter train,$*),,opencv-python-headless) || { \
		echo "If $(VENV) does not have Python $(PYTHON), delete it and run make again." >&2; exit 1; }
	@touch $@

# Packages that only tests use, and whose version bounds conflict with the latest libraries.
$(VENV)/.test-hosts: Makefile | $(VENV)/.dev
	$(UV) pip install -q --python $(VENV) --no-deps 'boxmot>=25,<26' 'norfair>=2.3,<3'
	$(UV) pip install -q --python $(VENV) --no-deps --target $(VENV)/portable \
		'opencv-python-headless>=4.12,<5' ncnn pnnx
	@touch $@
