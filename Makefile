# Each target makes its virtual environment and installs what it needs, once.

PYTHON ?= python3
# Twice quiet leaves only errors: setuptools warns at length of every editable install.
PIP_FLAGS ?= --quiet --quiet --disable-pip-version-check
PYTEST = -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile
SLOW_TESTS = $(shell grep ^tests tests/slow.txt)

.PHONY: demo test test-quick test-oldest lint docs bench

demo: .venv/.demo
	@.venv/bin/python examples/tour.py $(ARGS)

test: .venv/.test
	@.venv/bin/python -m compileall -q toolkit  # once, for the hundreds of processes that the tests start
	.venv/bin/python $(PYTEST) $(ARGS)

test-quick: .venv/.test
	@.venv/bin/python $(PYTEST) -m "not download" $(addprefix --ignore-glob=,$(SLOW_TESTS)) $(ARGS)

test-oldest: .venv-oldest/.oldest
	@.venv-oldest/bin/python -m compileall -q toolkit
	.venv-oldest/bin/python $(PYTEST) $(ARGS)

lint: .venv/.lint
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/.docs
	rm -rf build/docs docs/reference
	.venv/bin/python -m sphinx --quiet --fail-on-warning --conf-dir docs . build/docs
	@echo "The manual is at build/docs/README.html"

bench: .venv/.bench
	.venv/bin/python -m benchmarks $(ARGS)

# Dependency groups need pip 25.1.
.venv/pyvenv.cfg .venv-oldest/pyvenv.cfg:
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/python -m pip install $(PIP_FLAGS) "pip>=25.1"

# A stamp is named for its group in pyproject.toml.
define install
	@echo "Installing the $* dependencies into $(@D). With torch, that takes a few minutes."
	@$(@D)/bin/python -m pip install $(PIP_FLAGS) --editable . --group $*
	@touch $@
endef

.venv/.demo .venv/.test .venv/.lint .venv/.docs .venv/.bench: .venv/.%: pyproject.toml | .venv/pyvenv.cfg
	$(install)

.venv-oldest/.oldest: .venv-oldest/.%: pyproject.toml | .venv-oldest/pyvenv.cfg
	$(install)
