PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready

.PHONY: bench quick test lint generate asv asv-history

bench: $(INSTALLED)
	$(BIN)/smallops bench

# Most of the test files that start no process and compile nothing afresh.
QUICK := $(addprefix tests/, released rl optim tuning graph autograd/test_fused_nodes.py native/test_refusals.py \
	dispatch/test_diagnostics.py capture/test_capture.py $(addprefix ops/test_, records.py refusals.py) \
	$(addprefix observer/test_, effects.py staleness.py state.py) $(addprefix fusion/test_, refusals.py replay.py training.py) \
	$(addprefix patching/test_, shortcuts.py verification.py whole_calls.py))
quick: $(READY)
	$(BIN)/pytest --quiet --numprocesses 2 $(QUICK)

test: $(READY)
	$(BIN)/pytest --numprocesses 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The type stubs, the op table and the reference.
generate: $(READY)
	$(BIN)/python -m tools.generate

# Otherwise asv imports torch again for each case. Windows cannot fork, so this is not in asv.conf.json.
FORKING := --launch-method=forkserver

# The asv suite on the working tree. For one pass without statistics: make asv ASV_FLAGS=--quick
asv: $(READY)
	$(BIN)/asv machine --yes > /dev/null
	$(BIN)/asv run $(FORKING) --python=same --show-stderr $(ASV_FLAGS)

# The suite on a range of commits, each built in asv's own environment, and the site in .asv/html.
RANGE ?= HEAD^!
asv-history: $(READY)
	$(BIN)/asv machine --yes > /dev/null
	$(BIN)/asv run $(FORKING) --show-stderr $(ASV_FLAGS) '$(RANGE)'
	$(BIN)/asv publish

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	touch $@

$(READY): $(INSTALLED)
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@
