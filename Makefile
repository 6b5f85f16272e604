# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile
TORCH := torch==2.16.0
# The floors that pyproject.toml declares. The extra hides the newest release's `kernels`, which breaks older ones.
OLD_TORCH := torch==2.11.0
OLDEST := transformers[kernels]==5.2.0 click==8.4.2 filelock==3.32.0 huggingface-hub==1.33.0 onnx==1.20.0 \
	onnxruntime==1.32.0 onnxscript==0.7.0 openpyxl==3.1.0 pillow==11.3.0
MIDDLE := transformers[kernels]==5.17.0
# What lmms-eval imports to run a task. Its own list is many gigabytes.
LMMS_NEEDS := datasets evaluate jsonlines loguru numexpr pytablewriter python-dotenv sacrebleu \
	scikit-learn tenacity
PARITY := tests/test_official.py tests/test_matrix.py tests/test_loading.py tests/test_guard.py \
	$(addprefix tests/test_check.py::test_,it_cuts_what_the_stock_model_denies a_second_turn_sees_the_checked_text \
	pipeline_ask_and_saving_without_tokeneng a_streamer_gets_each_sentence_once_it_is_checked)
FLOORS := tests/test_scoring.py tests/test_sources.py tests/test_onnx.py tests/test_onnx_check.py \
	tests/test_hub.py::test_what_was_downloaded_works_without_the_hub
# Older releases run the whole matrix on LLaVA and SmolVLM, and on their variants the rows that show a difference.
BASICS := greedy or disabled or padded_batch or static_cache
VARIANTS := siglip or mistral or smolvlm or next or mplug
PYTEST := $(BIN)/pytest --quiet
WORKERS := --numprocesses auto --maxprocesses 4 --dist worksteal
# Only what is imported gets compiled, and then once.
unexport PYTHONDONTWRITEBYTECODE
# Long enough for a slow mirror. With more than 24 days in the environment, httpcore2 2.19 fails every download.
export HF_HUB_ETAG_TIMEOUT := 3600

.PHONY: demo test test-newest test-older test-oldest-torch lint benchmark benchmark-gpu

demo: .venv/.base
	$(PIP) scikit-image
	$(BIN)/python examples/demo.py

test:
	$(MAKE) --jobs 2 lint .venv/OLDEST/.done .venv/MIDDLE/.done
	$(PIP) --upgrade transformers
	$(MAKE) --jobs 2 test-newest test-older

test-newest: .venv/.dev
	$(PYTEST) $(WORKERS)

test-older: .venv/.dev .venv/OLDEST/.done .venv/MIDDLE/.done
	PYTHONPATH=$(CURDIR)/.venv/OLDEST $(PYTEST) $(PARITY) $(FLOORS) -k 'not (matrix and ($(VARIANTS))) or $(BASICS)'
	PYTHONPATH=$(CURDIR)/.venv/MIDDLE $(PYTEST) $(PARITY) -k '(not matrix or $(BASICS)) and not ($(VARIANTS))'

test-oldest-torch: .venv/.dev .venv/OLDEST/.done .venv/OLD_TORCH/.done
	PYTHONPATH=$(CURDIR)/.venv/OLDEST:$(CURDIR)/.venv/OLD_TORCH $(PYTEST) $(WORKERS) $(PARITY) $(FLOORS)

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
	$(PIP) $(TORCH) --editable '.[client,dev,onnx,serve]' $(LMMS_NEEDS)
	$(PIP) --no-deps lmms-eval==0.7.3
	touch $@

.venv/%/.done: pyproject.toml | .venv/.base
	$(PIP) --upgrade --target $(@D) $(foreach package,$($*),'$(package)')
	touch $@
