# shellcheck shell=bash
# Installs what the scripts in deploy/ need, from Debian and conda-forge. Sourced.

TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/asof-deploy/tools
export PATH=$TOOLS/bin:$PATH

fail() {
  echo "error: $*" >&2
  exit 1
}

step() {
  echo "== [${SECONDS}s] $*"
}

# eventually SECONDS COMMAND...: repeats the command until it succeeds.
eventually() {
  local deadline=$((SECONDS + $1)) said
  shift
  until said=$("$@" 2>&1); do
    ((SECONDS < deadline)) || fail "gave up on: $*"$'\n'"$said"
    sleep 0.5
  done
}

# from_conda PROGRAM:PACKAGE...: installs the packages whose program is missing.
from_conda() {
  local pair missing=() verb=install
  for pair; do
    [[ -x $TOOLS/bin/${pair%%:*} ]] || missing+=("${pair#*:}")
  done
  ((${#missing[@]})) || return 0
  command -v micromamba >/dev/null || fail "micromamba is needed to install ${missing[*]}"
  [[ -d $TOOLS/conda-meta ]] || verb=create
  micromamba "$verb" --quiet --yes --prefix "$TOOLS" --override-channels --channel conda-forge "${missing[@]}"
}

# Later kubelets drop cgroup v1 and containerd 1.x, which Debian 12 has.
install_control_plane() {
  from_conda etcd:etcd kube-apiserver:kubernetes-server=1.34 kubectl:kubernetes-client=1.34 \
    helm:kubernetes-helm "$@"
}

# Unpacked rather than installed, since Debian's package would also start a server.
install_promtool() (
  ! command -v promtool >/dev/null || exit 0
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" || exit
  apt-get download -qq prometheus || { apt-get update -q && apt-get download -qq prometheus; }
  dpkg-deb --extract prometheus_*.deb .
  install -D usr/bin/promtool "$TOOLS/bin/promtool"
)
