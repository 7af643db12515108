# For .github/workflows/ in a repository that has a farm.toml and its farm.lock. It takes:
#   a file     farm-requirements.txt: kernel-farm in the server's own release, and the frameworks that the sources need
#   variables  FARM_SERVER
#   secrets    FARM_READ_TOKEN (scope read) for the repository, and FARM_SUBMIT_TOKEN (scope submit) for an
#              environment `farm` that only the main branch may use, so that no pull request can reach it
name: kernels

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  pull-request:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    env:
      # A fork gets no secrets or variables, so it builds without the server.
      FARM_SERVER: ${{ secrets.FARM_READ_TOKEN != '' && vars.FARM_SERVER || '' }}
      FARM_TOKEN: ${{ secrets.FARM_READ_TOKEN }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -r farm-requirements.txt
      - run: farm explain
        continue-on-error: true
      - run: farm build --read-only --fallback local --locked -o out --junit kernels.xml
      - uses: actions/upload-artifact@v6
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
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -r farm-requirements.txt
      - run: farm build --fallback local --locked -o out --junit kernels.xml
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: kernels
          path: |
            out
            kernels.xml
