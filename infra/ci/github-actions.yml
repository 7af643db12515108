# For .github/workflows/ in a repository that has a farm.toml. It takes:
#   variables  FARM_SERVER, and FARM_PACKAGE: what pip should install, in the server's own release
#   secrets    FARM_READ_TOKEN (scope read) for the repository, and FARM_SUBMIT_TOKEN (scope submit) for an
#              environment `farm` that only the main branch may use, so that no pull request can reach it
name: kernels

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  FARM_PACKAGE: ${{ vars.FARM_PACKAGE }}

jobs:
  pull-request:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    env:
      # A fork gets no secrets, so it builds without the server.
      FARM_SERVER: ${{ secrets.FARM_READ_TOKEN != '' && vars.FARM_SERVER || '' }}
      FARM_TOKEN: ${{ secrets.FARM_READ_TOKEN }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "$FARM_PACKAGE"
      - run: farm explain
        continue-on-error: true
      - run: farm build --read-only --fallback local --locked -o kernels --junit kernels.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: kernels.xml

  main:
    if: github.event_name == 'push'
    runs-on: ubuntu-latest
    environment: farm
    env:
      FARM_SERVER: ${{ vars.FARM_SERVER }}
      FARM_TOKEN: ${{ secrets.FARM_SUBMIT_TOKEN }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "$FARM_PACKAGE"
      - run: farm build --fallback local --locked -o kernels --junit kernels.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: kernels
          path: |
            kernels
            kernels.xml
