name: compose

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  demo:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        profile: [rabbitmq, pulsar, replication, relay]
    steps:
      - uses: actions/checkout@v4
      - run: make compose-demo PROFILE=${{ matrix.profile }}
      - if: failure()
        run: docker compose --profile ${{ matrix.profile }} logs --tail 200

  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: make compose-test
      - if: failure()
        run: docker compose --profile test logs --tail 200
