# shellcheck shell=bash
# What the scripts share. They source it from the repository's root.

PATH=$PWD/.venv/bin:$PATH
# Without cached bytecode, every rank takes three times as long to import torch.
unset PYTHONDONTWRITEBYTECODE

# Ninja would run two jobs more than there are cores, and a file with libtorch takes 2 GiB.
if [[ -z ${CMAKE_BUILD_PARALLEL_LEVEL-} ]]; then
  CMAKE_BUILD_PARALLEL_LEVEL=$(env -u OMP_NUM_THREADS nproc)
  export CMAKE_BUILD_PARALLEL_LEVEL
fi

# So that build-wheel/ can use build/'s objects.
export CCACHE_BASEDIR=${CCACHE_BASEDIR:-$PWD}

say() { echo "$(basename "$0"): $*" >&2; }

fail() {
  say "$@"
  exit 1
}

# timed NAME COMMAND... runs the command, and says how long it took.
timed() {
  local start=$SECONDS status=0
  "${@:2}" || status=$?
  say "$1 $( ((status == 0)) && echo took || echo FAILED after) $((SECONDS - start)) s"
  return $status
}

# Installs those of the Debian packages that are missing, and says which.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "this is not Debian or Ubuntu, so it is up to you to install the likes of: $*"
    return
  fi
  local package missing=() available=() as_root=()
  for package; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      grep -qsx "$package" build/unavailable || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "there is no sudo to install ${missing[*]}." \
      "Ask root for them, or go on without: scripts/setup python build"
    as_root=(sudo)
  fi
  say "installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  for package in "${missing[@]}"; do
    if [[ $(LC_ALL=C apt-cache policy "$package") == *"Candidate: "[0-9]* ]]; then
      available+=("$package")
    else
      say "this distribution has no $package"
      mkdir -p build && echo "$package" >>build/unavailable
    fi
  done
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${available[@]}"
}

# Passes on what docs/examples/train_gpt.py prints, and fails unless the loss fell as stock DDP's did.
learned() {
  awk '{ print } $1 == "loss" { fell = $4 < $2 - 1 && ($4 - $7) ^ 2 < 1e-6 } END { exit !fell }' ||
    fail "the loss did not fall as with stock DDP."
}
