PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL ?= $(BIN)/pip install --quiet --no-compile
PROFILE ?= rabbitmq

.DEFAULT_GOAL := demo

# Containers often set it, and each of the tests' many processes would then compile numpy and pandas afresh.
unexport PYTHONDONTWRITEBYTECODE

# `make test BROKERS=compose` takes the shared brokers from docker-compose.yml.
ifeq ($(BROKERS),compose)
test: compose-brokers
test: export FEDBUS_TEST_RABBITMQ_URL = amqp://fed:fedbus@127.0.0.1:5672
test: export FEDBUS_TEST_PULSAR_URL = pulsar://127.0.0.1:6650
test: export FEDBUS_TEST_PULSAR_ADMIN_URL = http://127.0.0.1:8080
endif

.PHONY: simulate soak demo test test-fate test-hosts lint bench fuzz compose-brokers compose-demo compose-test compose-down

demo: .venv/product
	$(BIN)/fedbus demo

# Each of the tests' many processes would start a thread for every core, which spins for a while.
test: export OPENBLAS_NUM_THREADS = 1
test: export OMP_NUM_THREADS = 1
test: .venv/ready
	$(BIN)/pytest --numprocesses 5 --dist loadgroup --ignore tests/integrations --ignore tests/hosts $(ARGS)

test-hosts: .venv/ready
	$(BIN)/pytest tests/hosts $(ARGS)

test-fate: .venv/ready
	$(BIN)/pytest tests/integrations $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

simulate: .venv/ready
	$(BIN)/python -m tests.simulation $(ARGS)

soak: .venv/ready
	$(BIN)/python -m tests.soak $(ARGS)

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: .venv/ready
	$(BIN)/python -m tests.fuzz $(ARGS)

compose-brokers:
	docker compose up --wait rabbitmq pulsar

compose-demo:
	docker compose --profile $(PROFILE) up --build --abort-on-container-failure $(addsuffix -$(PROFILE),guest host arbiter)

compose-test:
	docker compose --profile test run --build --rm tests

compose-down:
	docker compose --profile '*' down --volumes

.venv/product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable .
	touch $@

.venv/ready: .venv/product
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@
