#!/usr/bin/env bash
# Builds the docs in site/, and fails on any warning. `scripts/docs.sh serve` previews them.
set -euo pipefail

source "$(dirname "${BASH_SOURCE[0]}")/setup.sh" docs
cd "$root"
exec "$python" -m mkdocs "${1:-build}" --strict "${@:2}"
