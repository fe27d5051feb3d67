#!/usr/bin/env bash
# Adds BertOp to a checkout of TensorFlow Serving, so that its next build of the model server has the op linked in.
# Running it again brings the op's sources up to date.
set -euo pipefail

if [[ $# != 1 || $1 == -* ]]; then
  echo "usage: $0 SERVING_CHECKOUT (see docs/deployment.md)" >&2
  exit 2
fi
here=$(dirname "$(realpath "$0")")
package=tensorflow_serving/custom_ops/model_modifier
server=$1/tensorflow_serving/model_servers/BUILD

if [[ ! -f $1/WORKSPACE ]] || ! grep -qs '^SUPPORTED_TENSORFLOW_OPS = ' "$server"; then
  echo "error: $1 is not a checkout of TensorFlow Serving with a WORKSPACE and SUPPORTED_TENSORFLOW_OPS" >&2
  exit 1
fi

rm -rf "${1:?}/$package/csrc"
mkdir -p "$1/$package"
cp -r "$here/../csrc" "$here/BUILD" "$here/highway.bzl" "$1/$package"

if ! grep -q "//$package:" "$server"; then
  sed -i "s|^SUPPORTED_TENSORFLOW_OPS = |&[\"//$package:bert_op\"] + |" "$server"
fi
if ! grep -q "//$package:" "$1/WORKSPACE"; then
  printf '\nload("//%s:highway.bzl", "model_modifier_highway")\n\nmodel_modifier_highway()\n' "$package" >> "$1/WORKSPACE"
fi
