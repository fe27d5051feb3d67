#!/bin/sh
set -eu

usage() {
  cat <<END
usage: $0 SOURCE_MODEL TARGET_MODEL OUT.pb [OPTION...]

Extracts the encoder of SOURCE_MODEL as a pattern, joins it to BertOp, and applies that recipe to TARGET_MODEL, which
is usually the same model. OUT.pb is the graph file alone. To use it with the variables in TARGET_MODEL:

  mv saved_model.pb original_saved_model.pb; ln -s OUT.pb saved_model.pb

Each OPTION goes to \`python -m model_modifier.replace\`. \$PYTHON names the Python to use (default: python3).
END
}

case "${1:-}" in -h | --help) usage; exit 0 ;; esac
if [ $# -lt 3 ]; then usage >&2; exit 2; fi

python=${PYTHON:-python3}
source_model=$1 target_model=$2 out=$3
shift 3

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' HUP INT TERM

"$python" -m model_modifier.extract_pattern -o "$scratch/pattern.pb" -- "$source_model" >/dev/null
"$python" -m model_modifier.make_recipe -- \
  "$scratch/pattern.pb" "$(dirname "$0")/fused_bert_node_def.pbtxt" "$scratch/recipe.pb" >/dev/null
"$python" -m model_modifier.replace "$@" --recipe "$scratch/recipe.pb" --output="$out" -- "$target_model"
