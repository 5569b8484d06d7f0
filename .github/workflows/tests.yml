name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  sessions:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        name: List one session for each release in the release table
        run: |
          names=$(scripts/nox --list --json -s lint unit matrix aphrodite | jq -c 'map(.session)')
          echo "names=$names" >> "$GITHUB_OUTPUT"

  run:
    needs: sessions
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.sessions.outputs.names) }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the engine's CUDA wheels
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: scripts/nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
