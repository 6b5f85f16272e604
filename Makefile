# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet
TORCH := torch==2.13.0
OLD_TRANSFORMERS := 5.2.0 5.17.0
# What lmms-eval imports to run a task. Its own list is many gigabytes, and 0.7.3 needs a filelock before 4.
LMMS_NEEDS := datasets evaluate 'filelock<4' jsonlines loguru numexpr openai pytablewriter python-dotenv sacrebleu \
	scikit-learn tenacity
PARITY := tests/test_official.py tests/test_matrix.py tests/test_loading.py tests/test_guard.py \
	$(addprefix tests/test_check.py::test_,it_cuts_what_the_stock_model_denies a_second_turn_sees_the_checked_text \
	pipeline_ask_and_saving_without_tokeneng a_streamer_gets_each_sentence_once_it_is_checked)
PYTEST := $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4

.PHONY: demo test lint benchmark benchmark-gpu

demo: .venv/.base
	$(PIP) scikit-image
	$(BIN)/python examples/demo.py

test: lint $(OLD_TRANSFORMERS:%=.venv/transformers-%/.done)
	$(PIP) --upgrade transformers
	$(PYTEST)
	for version in $(OLD_TRANSFORMERS); do \
		echo "transformers $$version"; \
		PYTHONPATH=$(CURDIR)/.venv/transformers-$$version $(PYTEST) $(PARITY) || exit 1; \
	done

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks

benchmark-gpu: .venv/.base
	$(BIN)/python -m benchmarks --device cuda --model llava-7b --part torch

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) $(TORCH) --editable .
	touch $@

.venv/.dev: .venv/.base Makefile
	$(PIP) $(TORCH) --editable '.[dev,onnx]' $(LMMS_NEEDS)
	$(PIP) --no-deps lmms-eval==0.7.3
	touch $@

# The extra hides the newest release's `kernels`, which breaks older ones.
.venv/transformers-%/.done: | .venv/.base
	$(PIP) --upgrade --target $(@D) 'transformers[kernels]==$*'
	touch $@
